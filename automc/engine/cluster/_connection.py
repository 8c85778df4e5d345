"""The Ray cluster that a search runs on: the caller's, one at an address, or a private one."""

import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import AuthenticationError, RayError

from automc._ray_private import free_resources, host_and_port, local_node_ids, running_cluster_address
from automc.config import Config
from automc.core import QUIET_ENVIRONMENT, InputError
from automc.engine.cluster._cleanup import environment, temporary_folder
from automc.engine.cluster._local_ray import private_ray
from automc.engine.cluster._placement import Node
from automc.engine.cluster._remote_timer import on_node

_ANSWER_SECONDS = 5
_RELEASE_SECONDS = 5
_CUDA_SECONDS = 120

_TUNE_ENVIRONMENT = {
    # The trial log is the record, so Tune's own logs and snapshots would only cost time.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",
    "TUNE_PRINT_ALL_TRIAL_ERRORS": "0",
    "RAY_AIR_NEW_OUTPUT": "0",
    # Ctrl-C must reach the caller as KeyboardInterrupt.
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    # Relative paths in the user's code keep their meaning inside a trial.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@contextmanager
def connect(address: str | None) -> Iterator[Path]:
    """Join the cluster at `address`, or start a private Ray. If Ray is already connected, use that and leave it.

    Yields a folder on this machine for Tune's `storage_path`, which is removed on exit.
    """
    with ExitStack() as stack:
        scratch = stack.enter_context(temporary_folder())
        stack.enter_context(environment(_TUNE_ENVIRONMENT))
        stack.callback(logging.getLogger("ray").setLevel, logging.getLogger("ray").level)
        logging.getLogger("ray").setLevel(logging.ERROR)

        if not ray.is_initialized():
            if address is None:
                # Its workers inherit this process's environment, QUIET_ENVIRONMENT included.
                stack.enter_context(_driver(stack.enter_context(private_ray(scratch / "ray"))))
            else:
                stack.enter_context(_join(address))
        yield scratch


def live_nodes() -> list[Node]:
    """Each node's resources, whether or not they are in use. Only GPUs that torch can use count."""
    unusable = _without_cuda()
    return [_node(node["Resources"], node["NodeID"] not in unusable) for node in ray.nodes() if node["Alive"]]


def free_nodes() -> list[Node]:
    """What other jobs leave free. The workers of this search's last phase take a moment to go."""
    whole, end = sum(node.cpus for node in live_nodes()), time.monotonic() + _RELEASE_SECONDS
    unusable = _without_cuda()
    while True:
        free = [_node(resources, node not in unusable) for node, resources in free_resources().items()]
        if sum(node.cpus for node in free) >= whole or time.monotonic() > end:
            return free
        time.sleep(0.1)


def gpu_warnings(config: Config) -> list[str]:
    """Names the nodes whose GPUs would train if torch could use them. A Mac's never could."""
    if config.train.device == "cpu" or config.train.epochs == 0 or sys.platform == "darwin":
        return []
    hosts = ", ".join(sorted(_without_cuda().values()))
    return [f"The GPUs of {hosts} are not used: torch cannot start CUDA there."] if hosts else []


def _node(resources: dict[str, float], has_cuda: bool) -> Node:
    cpus, gpus, memory = (int(resources.get(name, 0)) for name in ("CPU", "GPU", "memory"))
    return Node(cpus, gpus if has_cuda else 0, memory)


def _without_cuda() -> dict[str, str]:
    """The host names, by node id. Ray counts a Mac's GPU, and one whose driver or torch does not suit it."""
    hosts = {
        node["NodeID"]: node["NodeManagerHostname"]
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU") and node["Resources"].get("GPU")
    }
    with ThreadPoolExecutor() as threads:
        return {node: hosts[node] for node, has in zip(hosts, threads.map(_has_cuda, hosts), strict=True) if not has}


@cache
def _has_cuda(node: str) -> bool:
    def ask() -> bool:
        import torch

        return torch.cuda.is_available()

    if node == ray.get_runtime_context().get_node_id():
        return ask()
    try:
        return ray.get(ray.remote(ask).options(**on_node(node)).remote(), timeout=_CUDA_SECONDS)
    except RayError:
        return False


@contextmanager
def _join(address: str) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            found = _find(address)
            # Ray otherwise tries twenty times when what answers is not a Ray head.
            with environment({"RAY_gcs_server_port_wait_time_s": "1"}):
                stack.enter_context(_driver(found, runtime_env={"env_vars": QUIET_ENVIRONMENT}))
        except AuthenticationError as error:
            raise InputError(
                f"cluster.address: the Ray cluster at {address} did not accept this machine's token. "
                "Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN to what `ray get-auth-token` prints on the head node."
            ) from error
        except OSError as error:
            raise InputError(f"cluster.address: no Ray cluster answers at {address} ({error}).") from error
        except RuntimeError as error:
            if not str(error).startswith("Version mismatch"):
                raise
            versions = " ".join(str(error).split())
            raise InputError(f"cluster.address: every node needs the same Ray and Python. {versions}") from error
        yield


def _find(address: str) -> str:
    """Check in seconds what `ray.init` would wait minutes for."""
    if address == "auto":
        address = running_cluster_address()
    host, port = host_and_port(address)
    if "://" in address or not host or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"cluster.address must be `auto` or the head node's HOST:PORT, not {address!r}.")
    socket.create_connection((host, int(port)), _ANSWER_SECONDS).close()
    if not local_node_ids():
        raise InputError(
            f"cluster.address: this machine is not a node of the cluster at {address}. "
            f"Run `ray start --address={address} --num-cpus=0` here first."
        )
    return address


@contextmanager
def _driver(address: str, **options: Any) -> Iterator[None]:
    try:
        # Ray points `breakpoint()` at its own debugger, for good.
        with _keeping_sigterm(), environment({"PYTHONBREAKPOINT": os.getenv("PYTHONBREAKPOINT", "")}):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        yield
    finally:
        with _keeping_sigterm(), _without_garbage_collection():
            ray.shutdown()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Collects garbage, and then pauses the collector.

    Ray ends the process if any thread touches it while it shuts down, as one that collects Tune's handles does.
    """
    enabled = gc.isenabled()
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def _keeping_sigterm() -> Iterator[None]:
    """Restores the SIGTERM handler, which `ray.init` replaces and `ray.shutdown` resets."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
