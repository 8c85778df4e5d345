"""A one-node Ray that only this process can use. `ray.init` has no options for most of this."""

import os
import secrets
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from automc._ray_private import loopback_node, machine_limits, reread_authentication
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


@contextmanager
def private_ray(folder: Path) -> Iterator[str]:
    """Start a node on loopback that keeps its files in `folder`, and yield its address."""
    with ExitStack() as stack:
        too_long = len(os.fsencode(tempfile.gettempdir())) > _LONGEST_SOCKET_PARENT
        sockets = stack.enter_context(temporary_folder("/tmp")) if too_long else folder.parent

        stack.callback(reread_authentication)
        # Before 2.61, Ray asks for no token unless it is told to.
        stack.enter_context(environment({"RAY_AUTH_MODE": os.getenv("RAY_AUTH_MODE", "token")}))
        # A token in the environment keeps Ray from writing one to the user's home.
        stack.enter_context(environment({"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        reread_authentication()
        # Workers can then import whatever the caller's script or notebook could.
        stack.enter_context(
            environment({"PYTHONPATH": os.pathsep.join(str(Path(each).absolute()) for each in sys.path)})
        )
        defaults = QUIET_ENVIRONMENT | _KEEP_FREED_MEMORY
        stack.enter_context(environment({name: os.getenv(name, value) for name, value in defaults.items()}))

        # The node's processes then bind to loopback.
        stack.enter_context(environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}))

        cpus, memory = machine_limits()
        # Ray follows the cgroup's quota, but not the process's affinity.
        if hasattr(os, "sched_getaffinity"):
            cpus = min(cpus, len(os.sched_getaffinity(0)))
        stack.callback(_kill_node, folder)
        node = loopback_node(folder, sockets, max(cpus, 1), min(_OBJECT_STORE_BYTES, memory // 4))
        address, raylet = stack.enter_context(node)

        # The kernel kills the raylet with this process, but its agents would spend a minute trying to report that.
        agents = psutil.Process(raylet).children()
        stack.enter_context(if_killed(_KILL, *(str(agent.pid) for agent in agents)))
        yield address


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
