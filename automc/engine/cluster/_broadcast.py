"""Brings the workload, and any data on disk, to the nodes. They need no disk in common."""

import io
import os
import pickle
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import ray
import torch
from ray.exceptions import RayActorError

from automc.core import ModelFile
from automc.data import DiskCache, shared_file
from automc.engine.cluster._remote_timer import RemoteLatencyTimer, on_node
from automc.engine.cluster._storage import BlobRef
from automc.engine.trial._workload import Workload
from automc.engine.trial.language._workload import LanguageWorkload
from automc.runtimes import LatencyTimer

AnyWorkload = Workload | LanguageWorkload

_PIECE_BYTES = 64_000_000
_own_copies: list["_NodeCopy"] = []
"""Those that must last as long as this process."""


class SharedWorkload:
    """The workload, where every node can fetch it."""

    def __init__(self, workload: AnyWorkload, timer: LatencyTimer, store: Callable[[bytes], BlobRef] | None) -> None:
        """Without a `store` it goes into Ray's object store, from which each node reads its arrays without a copy."""
        self._parts: Any = store(_pickled(workload)) if store else put_by_value(workload)
        self._remote_timer = (
            timer if isinstance(timer, RemoteLatencyTimer) else RemoteLatencyTimer.of(workload.config.target)
        )
        self._home = ray.get_runtime_context().get_node_id()
        others = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
        self._pieces: list[BlobRef] = []
        self._copies: dict[str, Any] = {}
        if disk_cache := workload.disk_cache:
            self._pieces = [
                _piece_ref(disk_cache, at, self._home, store) for at in range(0, disk_cache.size, _PIECE_BYTES)
            ]
            copy = ray.remote(_NodeCopy)
            self._copies = {
                node: copy.options(**on_node(node)).remote(self._pieces) for node in others if node != self._home
            }

    def fetch(self) -> Any:
        workload = pickle.loads(self._parts()) if callable(self._parts) else get_by_value(self._parts)
        if workload.disk_cache and (node := ray.get_runtime_context().get_node_id()) != self._home:
            workload.disk_cache.path = self._copy_on(node)
        return workload

    def timer(self, workload: AnyWorkload) -> LatencyTimer:
        """A trial times its own file, unless it runs on other hardware than the target."""
        target = workload.config.target
        if target.resource or target.command or LatencyTimer(target).hardware() != workload.baseline.hardware:
            return self._remote_timer
        return LatencyTimer(target)

    def _copy_on(self, node: str) -> Path:
        try:
            return ray.get(self._copies[node].path.remote())
        except (KeyError, RayActorError):  # The node has joined since.
            _own_copies.append(_NodeCopy(self._pieces))
            return _own_copies[-1].path()


def put_by_value(value: object) -> Any:
    """Puts a value in Ray's object store, with the user's modules pickled by value, as `ray.put` would not."""
    buffers: list[pickle.PickleBuffer] = []
    return ray.put((_pickled(value, buffers.append), buffers))


def get_by_value(reference: Any) -> Any:
    pickled, buffers = ray.get(reference)
    return pickle.loads(pickled, buffers=buffers)


def _pickled(value: object, on_buffer: Callable[[pickle.PickleBuffer], None] | None = None) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=on_buffer).dump(value)
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Passes weights and files as buffers, where a plain pickle would hold one more copy of each."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, ModelFile):
            return _file_from, (pickle.PickleBuffer(value.read()),)
        is_plain = type(value) is torch.Tensor and value.dtype == torch.float32 and not value.requires_grad
        if is_plain and value.layout == torch.strided and value.is_contiguous() and not vars(value):
            return torch.tensor, (value.numpy(),)
        return super().reducer_override(value)


def _file_from(buffer: Any) -> ModelFile:
    return ModelFile(bytes(buffer))


class _NodeCopy:
    """One node's copy of the disk cache. The file goes with this process."""

    def __init__(self, pieces: list[BlobRef]) -> None:
        self._file, self._path = shared_file()
        for piece in pieces:
            self._file.write(piece())
        self._file.flush()

    def path(self) -> Path:
        return Path(self._path)


def _piece_ref(disk_cache: DiskCache, offset: int, home: str, store: Callable[[bytes], BlobRef] | None) -> BlobRef:
    path, size = str(disk_cache.path), _PIECE_BYTES

    # A closure, so that the worker which runs it need not import automc.
    def read() -> bytes:
        with Path(path).open("rb") as file:
            return os.pread(file.fileno(), size, offset)

    return store(read()) if store else partial(_run_on, home, read)


def _run_on(node: str, function: Callable[[], bytes]) -> bytes:
    return ray.get(ray.remote(function).options(**on_node(node)).remote())
