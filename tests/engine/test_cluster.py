"""Each scenario runs once, as a script in a namespace of its own, and prints what it saw."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import ray
from ray._private.authentication.authentication_utils import is_token_auth_enabled

from automc.config import load_config
from automc.core import QUIET_ENVIRONMENT, InputError
from automc.engine.cluster import _connection
from automc.engine.cluster._autoscaler import _addresses_with_cpus, _reserved
from automc.engine.cluster._connection import connect, live_nodes
from tests.namespaces import add_interface, attempts_to_leave, isolated, listeners


def start(scenario, folder):
    # Too long for a socket's path.
    temporary, home = folder / ("long" * 30), folder / "home"
    temporary.mkdir()
    home.mkdir()
    return subprocess.Popen(
        isolated([sys.executable, "-m", "tests.engine.test_cluster", scenario.__name__]),
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TMPDIR": str(temporary), "HOME": str(home), "RAY_ADDRESS": "127.0.0.1:1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def alive(processes):
    ids = {process.pid for process in processes}
    return [p.pid for p in psutil.process_iter(["status"]) if p.pid in ids and p.info["status"] != psutil.STATUS_ZOMBIE]


def files_in(folder):
    return [path for child in folder.iterdir() for path in child.iterdir()]


@ray.remote
def worker_environment():
    print("a worker's log")
    return {name: os.environ.get(name) for name in QUIET_ENVIRONMENT}


def start_twice():
    add_interface()
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    signals, seen = [], {}
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    before = dict(os.environ)

    try:
        with connect(None):
            seen["nodes"] = [node.cpus for node in live_nodes()]
            seen["worker_environment"] = ray.get(worker_environment.remote())
            seen["token"] = [is_token_auth_enabled(), ray.get(ray.remote(is_token_auth_enabled).remote())]
            seen["listeners"] = listeners()
            processes = psutil.Process().children(recursive=True)
            os.kill(os.getpid(), signal.SIGTERM)
            signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        seen["processes"], seen["survivors"] = len(processes), alive(processes)
    os.kill(os.getpid(), signal.SIGTERM)

    with connect(None):
        with connect(None):
            value = ray.put(42)
        kept = [{f"node:{address}": 0.001} for address in _addresses_with_cpus()]
        with _reserved([{"CPU": 1}] * 2) as too_many, _reserved(kept) as keeping:
            seen["demand_met"] = [too_many.wait(1), keeping.wait(60)]
        seen["after_inner_block"] = ray.get(value)

    seen |= {"signals": len(signals), "same_environment": dict(os.environ) == before, "attempts": attempts_to_leave()}
    print(json.dumps(seen))


def wait_to_be_killed():
    with connect(None):
        ray.get(worker_environment.remote())
        print("ready", flush=True)
        signal.pause()


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    with start(start_twice, folder) as script:
        try:
            out, err = script.communicate(timeout=300)
        finally:
            script.kill()
    assert script.returncode == 0, err
    return json.loads(out) | {"stderr": err, "files": files_in(folder)}


def test_cpus_follow_the_affinity(seen):
    assert seen["nodes"] == [1]


def test_listens_on_loopback_only(seen):
    assert seen["listeners"]
    assert set(seen["listeners"]) <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_the_driver_and_the_workers_use_a_token(seen):
    assert seen["token"] == [True, True]


def test_tries_no_other_host(seen):
    assert seen["attempts"] == 0


def test_is_quiet(seen):
    assert seen["worker_environment"] == QUIET_ENVIRONMENT
    assert seen["stderr"] == ""


def test_nothing_outlives_an_interrupted_block(seen):
    assert seen["processes"] > 0
    assert seen["survivors"] == []
    assert seen["files"] == []
    assert seen["same_environment"]


def test_the_callers_sigterm_handler_stays(seen):
    assert seen["signals"] == 2


def test_a_connected_ray_is_used_and_left_running(seen):
    assert seen["after_inner_block"] == 42


def test_demand_for_more_cpus_waits_and_a_node_can_be_kept(seen):
    assert seen["demand_met"] == [False, True]


def test_nothing_outlives_a_killed_driver(tmp_path):
    with start(wait_to_be_killed, tmp_path) as script:
        try:
            assert script.stdout.readline() == "ready\n", script.stderr.read()
            processes = psutil.Process(script.pid).children(recursive=True)
        finally:
            script.kill()
    deadline = time.monotonic() + 120
    while alive(processes) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert alive(processes) == []
    assert files_in(tmp_path) == []


def test_an_address_where_nothing_answers_is_bad_input():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with pytest.raises(InputError, match=f"no Ray cluster answers at {address}"), connect(address):
            pass


@pytest.mark.parametrize("address", ["local", "localhost:port", "localhost:99999", "ray://localhost:10001"])
def test_a_malformed_address_is_bad_input(address):
    with pytest.raises(InputError, match="HOST:PORT"), connect(address):
        pass


def test_garbage_is_collected_while_ray_can_still_be_touched():
    class Handle:
        def __del__(self):
            connected.append(ray.is_initialized())

    connected = []
    with connect(None):
        handle = Handle()
        handle.cycle = handle
        gc.collect()  # Now only a full collection would find it.
        del handle
    assert (connected, gc.isenabled()) == ([True], True)


def test_jobs_on_a_node_with_several_gpus_share_no_process(monkeypatch):
    # Imported here, since the scenarios above need no torch.
    from automc.engine.cluster._jobs import spread_jobs

    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 2}')
    monkeypatch.setattr(_connection, "_has_cuda", lambda _: True)
    with connect(None):
        found = list(spread_jobs(lambda _job, _config, device: (device, os.getpid()), load_config({}), 1, range(3)))
    assert {device for device, _ in found} == {"cuda"} and len(set(found)) == 3


if __name__ == "__main__":
    globals()[sys.argv[1]]()
