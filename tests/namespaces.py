"""Network namespaces that lead nowhere, for tests that run Ray. They need root, util-linux and iproute2."""

import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import pytest

HEAD, WORKER = "10.77.0.1", "10.77.0.2"
_PORT = 6379
_MACHINE = ["unshare", "--net", "--pid", "--fork", "--mount-proc"]


def isolated(argv):
    """`argv`, wrapped to run in a new network namespace that has only loopback."""
    _require(["unshare", "--net"])
    return ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "isolated", *map(str, argv)]


@dataclass(frozen=True)
class Node:
    address: str
    """The cluster's, for `cluster.address`."""
    pid: int
    environment: dict
    core: int | None = None
    peer: "Node | None" = None

    def run(self, argv, *, cwd=None, env=None, **kwargs):
        """`subprocess.run` on this node. `env` adds to the node's environment."""
        enter = ["nsenter", f"--target={self.pid}", "--net", "--pid", "--mount", f"--wd={cwd or Path.cwd()}"]
        enter += [] if self.core is None else ["taskset", "-c", str(self.core)]
        return subprocess.run([*enter, *map(str, argv)], env=self.environment | (env or {}), **kwargs)

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)

    def check(self, *argv):
        done = self.run(argv, capture_output=True, text=True, timeout=180)
        assert done.returncode == 0, done.stdout + done.stderr


@contextmanager
def two_nodes(tmp_path, cores=(None, None)):
    """Start two one-CPU Ray nodes joined by a veth pair, and yield the head. Its `peer` has the resource `device`.

    Each has its own processes, home and temporary folder. Only the head sees what is in `tmp_path`.
    """
    _require(_MACHINE)
    with ExitStack() as stack:
        # Not under tmp_path, which is too long for Ray's sockets.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="node-", dir="/tmp"))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_USAGE_STATS_ENABLED": "0",
            # The head sends one report even when they are disabled, unless it has nowhere to send it.
            "RAY_USAGE_STATS_REPORT_URL": "",
        }
        head, worker = (Node(f"{HEAD}:{_PORT}", stack.enter_context(_machine()), environment, core) for core in cores)

        # Otherwise the link, and the head's address with it, would go when the worker is killed.
        stack.enter_context(Path(f"/proc/{worker.pid}/ns/net").open("rb"))
        link = f"ip link add name wire netns {head.pid} type veth peer name wire netns {worker.pid}"
        subprocess.run(isolated(link.split()), check=True)
        for node, ip in ((head, HEAD), (worker, WORKER)):
            node.check("sh", "-c", f"ip link set lo up && ip address add {ip}/24 dev wire && ip link set wire up")
            node.check("mount", "-t", "tmpfs", "tmpfs", home)
            # Ray asks cloud metadata servers where it is, unless this file exists.
            node.check("sh", "-c", "echo {} > ~/ray_bootstrap_config.yaml")
        worker.check("mount", "-t", "tmpfs", "tmpfs", tmp_path)

        start = [
            sys.executable,
            "-m",
            "ray.scripts.scripts",
            "start",
            "--num-cpus=1",
            "--object-store-memory=500000000",
        ]
        head.check(*start, f"--node-ip-address={HEAD}", "--head", f"--port={_PORT}", "--include-dashboard=false")
        worker.check(*start, f"--node-ip-address={WORKER}", f"--address={head.address}", '--resources={"device": 1}')
        yield replace(head, peer=worker)


@contextmanager
def _machine():
    """Yield the id of the first process in new namespaces.

    It ends when its input closes, even if the tests are killed, and the kernel then kills all that ran beside it.
    """
    argv = [*_MACHINE, "sh", "-c", "echo ready; cat; true"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as unshare:
        unshare.stdout.readline()
        (first,) = psutil.Process(unshare.pid).children()
        yield first.pid


def _require(unshare):
    for program, package in (("ip", "iproute2"), ("unshare", "util-linux"), ("nsenter", "util-linux")):
        if shutil.which(program) is None:
            pytest.skip(f"network namespaces need {package}")
    done = subprocess.run([*unshare, "true"], capture_output=True, text=True)
    if done.returncode != 0:
        pytest.skip(f"network namespaces need root: {done.stderr.strip()}")


def add_interface():
    """Give an isolated namespace an address besides loopback, with nothing behind it."""
    for command in ("link add name lan type veth peer name end", "address add 10.78.0.1/32 dev lan", "link set lan up"):
        subprocess.run(["ip", *command.split()], check=True)


def listeners():
    """The addresses on which anything in this namespace listens."""
    return sorted({each.laddr.ip for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN})


def attempts_to_leave():
    """How often this namespace found no route to a host, or sent a datagram, as a DNS query is."""
    rows = [line.split() for line in Path("/proc/net/snmp").read_text().splitlines()]
    counters = {
        names[0] + name: value
        for names, values in zip(rows[::2], rows[1::2], strict=True)
        for name, value in zip(names, values, strict=True)
    }
    return int(counters["Ip:OutNoRoutes"]) + int(counters["Udp:OutDatagrams"])
