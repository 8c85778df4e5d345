"""`--detach`, `status` and `stop`, against a real head and its dashboard."""

import json
import os
import secrets
import sys
import tempfile
import time

import pytest

from tests.engine.runs import AUTOMC, summary_of
from tests.namespaces import _MACHINE, HEAD, Node, _machine, _require

DASHBOARD = "http://127.0.0.1:8265"


@pytest.fixture
def head():
    pytest.importorskip("aiohttp_cors", reason="needs ray[default]")
    _require(_MACHINE)
    with tempfile.TemporaryDirectory(prefix="node-", dir="/tmp") as home, _machine() as pid:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"HOME": home, "TMPDIR": home, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        node = Node(HEAD, pid, environment | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_USAGE_STATS_REPORT_URL": ""})
        node.check("sh", "-c", f"ip link set lo up && ip address add {HEAD}/32 dev lo")
        node.check("mount", "-t", "tmpfs", "tmpfs", home)
        node.check("sh", "-c", "echo {} > ~/ray_bootstrap_config.yaml")
        options = ["--head", f"--node-ip-address={HEAD}", "--num-cpus=1", "--object-store-memory=500000000"]
        node.check(sys.executable, "-m", "ray.scripts.scripts", "start", *options)
        yield node


def test_a_detached_search_is_followed_and_stopped(project, head):
    def automc(*arguments, expect=0, **environment):
        done = head.run([*AUTOMC, *arguments], env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == expect, done.stdout + done.stderr
        return done.stdout + done.stderr

    def status():
        return json.loads(automc("status", "runs/my toy", "--json"))

    def wait_for(condition):
        deadline = time.monotonic() + 300
        while not condition(found := status()):
            assert found["status"] == "running" and time.monotonic() < deadline, found["reason"]
            time.sleep(3)
        return found

    run = project / "runs/my toy"
    detach = ["search", "toy.yaml", "--detach", f"cluster.dashboard={DASHBOARD}", "name=my toy"]
    assert "RAY_AUTH_TOKEN" in automc(*detach, expect=2, RAY_AUTH_TOKEN="0" * 64)
    assert not run.exists()

    automc(*detach, "model.weights=missing.pt")
    assert "missing.pt" in wait_for(lambda found: found["status"] == "failed")["reason"]

    # Ray's client would prefer this variable to the dashboard that it is given.
    assert f"this machine ({HEAD})" in automc(*detach, RAY_ADDRESS="http://127.0.0.1:1")
    assert "Another search is running" in automc(*detach, expect=2)
    job = (run / "automc-job.json").read_text()
    assert json.loads(job).items() >= {"format": 1, "dashboard": DASHBOARD}.items()
    assert head.environment["RAY_AUTH_TOKEN"] not in job
    wait_for(lambda found: found["trials"]["completed"])
    assert "address: auto" in (run / "config.yaml").read_text()

    assert automc("stop", run, "--wait=200").startswith("Stopped")
    stopped = status()
    assert stopped["status"] == "interrupted" and not stopped["warnings"][len(summary_of(run)["warnings"]) :]
    assert stopped["trials"] == summary_of(run)["trials"]
