"""A one-node Ray that only this process can use.

`ray.init` has no options for most of this, so the node is built from Ray's private parts, as they are in 2.61.
"""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from ray._common.network_utils import get_localhost_ip
from ray._common.utils import get_system_memory
from ray._private import ray_constants, utils
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from automc.core import QUIET_ENVIRONMENT
from automc.engine.cluster._cleanup import environment, if_killed, temporary_folder

# Ray's default is 30% of the machine's memory. What does not fit spills to the temporary folder.
_OBJECT_STORE_BYTES = 2_000_000_000
# A Unix socket's whole path must fit in 103 bytes.
_LONGEST_SOCKET_PARENT = 70
_EXIT_SECONDS = 10

# glibc otherwise hands each training step's activations back to the kernel, and the next step faults them in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**29)}

_KILL = """
import contextlib, os, signal
for pid in sys.argv[1:]:
    with contextlib.suppress(ProcessLookupError):
        os.kill(int(pid), signal.SIGKILL)
"""

_SYSTEM_CONFIG = {
    # Only the dashboard reads these.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    # Tune's and Train's actors have runtime environments of their own, so they cannot use a spare worker.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
}


class _NodeWithoutDashboard(Node):
    def start_api_server(self, **_: Any) -> None:
        """With `include_dashboard=False` this still starts, to query cloud metadata and send a usage report."""


@contextmanager
def private_ray(folder: Path) -> Iterator[str]:
    """Start a node on loopback that keeps its files in `folder`, and yield its address."""
    with ExitStack() as stack:
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_PARENT
        sockets = stack.enter_context(temporary_folder("/tmp")) if too_long else folder.parent

        # A token in the environment keeps Ray from writing one to the user's home. Ray caches whichever it read.
        tokens = AuthenticationTokenLoader.instance()
        stack.callback(tokens.reset_cache)
        stack.enter_context(environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        tokens.reset_cache()
        # Workers can then import whatever the caller's script or notebook could.
        stack.enter_context(
            environment({"PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path)})
        )
        defaults = QUIET_ENVIRONMENT | _KEEP_FREED_MEMORY
        stack.enter_context(environment({name: os.getenv(name, value) for name, value in defaults.items()}))

        # Without clustering Ray binds to loopback, and does not probe for a route to find its address.
        # It reads the variable on import, which in this process has already happened.
        stack.enter_context(environment({ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0"}))
        stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))

        stack.callback(_kill_node, folder)
        # The raylet insists on a dashboard agent. That of a minimal install serves nothing and collects nothing.
        with _replaced(utils, "get_dashboard_dependency_error", ImportError):
            node = _NodeWithoutDashboard(_parameters(folder, sockets), head=True, shutdown_at_exit=False)

        # The kernel kills the raylet with this process, but its agents would spend a minute trying to report that.
        (raylet,) = node.all_processes[ray_constants.PROCESS_TYPE_RAYLET]
        agents = psutil.Process(raylet.process.pid).children()
        stack.enter_context(if_killed(_KILL, *(str(agent.pid) for agent in agents)))
        yield node.gcs_address


def _parameters(folder: Path, sockets: Path) -> RayParams:
    return RayParams(
        node_ip_address=get_localhost_ip(),
        num_cpus=_usable_cpus(),
        # Ray asks a metadata server about any TPU that it finds.
        resources={"TPU": 0},
        object_store_memory=min(_OBJECT_STORE_BYTES, get_system_memory() // 4),
        temp_dir=str(folder),
        raylet_socket_name=str(sockets / "raylet"),
        plasma_store_socket_name=str(sockets / "store"),
        no_monitor=True,
        include_log_monitor=False,
        _system_config=dict(_SYSTEM_CONFIG),
    )


def _usable_cpus() -> int:
    """Ray follows the cgroup's quota, but not the process's affinity."""
    cpus = int(utils.get_num_cpus(override_docker_cpu_warning=True))
    if hasattr(os, "sched_getaffinity"):
        cpus = min(cpus, len(os.sched_getaffinity(0)))
    return max(1, cpus)


def _kill_node(folder: Path) -> None:
    """Kill the node's servers and their workers. Found by their arguments, they include those of a half-made node."""
    servers, workers = [], []
    for child in psutil.Process().children():
        with suppress(psutil.Error):
            if any(str(folder) in argument for argument in child.cmdline()):
                # A stopped raylet cannot start a worker that the list would miss.
                child.suspend()
                servers.append(child)
                workers += child.children(recursive=True)
    for process in workers + servers:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(servers, _EXIT_SECONDS)

    # The workers are now init's to reap, and a container's init may never do so.
    deadline = time.monotonic() + _EXIT_SECONDS
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.01)


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        setattr(owner, name, before)
