"""Runs a file on ONNX Runtime's CPU provider, as a deployer would."""

import platform
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

Feed = dict[str, NDArray[Any]]

_PREDICTION_BATCH = 16
_ERRORS_ONLY = 3


@cache
def hardware() -> str:
    """What a latency was measured on. The instruction sets tell apart virtual CPUs that share a name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    useful = [flag for flag in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp") if flag in flags]
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(useful) or platform.machine()}), ONNX Runtime {ort.__version__}"


def session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    # Otherwise an idle session's threads spin, and slow the file that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(file: bytes, options: ort.SessionOptions, **settings: Any) -> ort.InferenceSession:
    return ort.InferenceSession(file, options, providers=["CPUExecutionProvider"], **settings)


class Session:
    def __init__(self, file: bytes, threads: int = 1) -> None:
        self._session = open_session(file, session_options(threads))
        self._inputs = self._session.get_inputs()

    def feed(self, inputs: Any) -> Feed:
        # The exporter drops an input that nothing reads, as a mask is once all attention has gone.
        by_name = isinstance(inputs, Mapping) and all(slot.name in inputs for slot in self._inputs)
        tensors = [inputs[slot.name] for slot in self._inputs] if by_name else tree_leaves(inputs)
        return {slot.name: tensor.contiguous().numpy() for slot, tensor in zip(self._inputs, tensors, strict=True)}

    def run(self, feed: Feed) -> list[NDArray[Any]]:
        return self._session.run(None, feed)

    def _run_rows(self, feed: Feed, rows: NDArray[Any]) -> list[NDArray[Any]]:
        outputs = self.run({name: array[rows] for name, array in feed.items()})
        # A bare `squeeze()` in the model takes the batch axis from a batch of one.
        return [output[None] if len(rows) == 1 and output.shape[:1] != (1,) else output for output in outputs]

    def predict(self, inputs: Any) -> list[Tensor]:
        """Every output of the file, for any number of examples."""
        feed, batch = self.feed(inputs), self._inputs[0].shape[0]
        count, fixed = len(tree_leaves(inputs)[0]), isinstance(batch, int)
        size = batch if fixed else _PREDICTION_BATCH
        # A file with a fixed batch size gets a last batch filled up with repeats.
        rows = np.arange(count + (-count % size if fixed else 0)) % count
        parts = [self._run_rows(feed, rows[start : start + size]) for start in range(0, count, size)]
        return [torch.from_numpy(np.concatenate(output)[:count]) for output in zip(*parts, strict=True)]
