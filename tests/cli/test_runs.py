import json
import multiprocessing
import os
import socket
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from automc.cli._app import app
from automc.core import MlflowRun, Summary, TrialCounts
from automc.store import Job, RunFolder
from automc.tracking.mlflow._location import find_store

RUNNING = Summary(name="net", seconds=65.0, budget_seconds=600.0, trials=TrialCounts(7, 0, 1))


def automc(*arguments, expect=0):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done.output


def status(run):
    return json.loads(automc("status", run, "--json"))


def search(path, started, obedient):
    with (folder := RunFolder(path)).claim({}):
        folder.write_summary(RUNNING)
        started.set()
        while not (obedient and folder.stop_requested()):
            time.sleep(0.02)
        folder.write_summary(replace(RUNNING, status="interrupted"))


@pytest.fixture
def driver(tmp_path, request):
    context = multiprocessing.get_context("fork")
    process = context.Process(target=search, args=(tmp_path, started := context.Event(), request.param), daemon=True)
    process.start()
    assert started.wait(60)
    yield process
    process.kill()


@pytest.mark.parametrize("driver", [True], indirect=True)
def test_a_plain_search_is_followed_and_stopped(driver, tmp_path):
    assert status(tmp_path)["status"] == "running" and status(tmp_path)["seconds"] > 65
    assert "of 10m 00s | trials: 7 completed, 0 stopped, 1 failed" in automc("status", tmp_path)
    assert automc("stop", tmp_path).startswith("Stopped")
    assert status(tmp_path)["status"] == "interrupted"
    assert automc("stop", tmp_path).startswith("No search is running")


@pytest.mark.parametrize("driver", [False], indirect=True)
def test_a_driver_that_hangs_or_dies_is_noticed(driver, tmp_path):
    assert "still running" in automc("stop", tmp_path, "--wait=0", expect=1)
    driver.kill()
    driver.join()
    assert status(tmp_path)["status"] == "failed" and "driver has died" in automc("status", tmp_path)


@pytest.mark.parametrize("command", ["status", "stop", "report", "ui"])
def test_what_is_not_a_run_is_refused_and_left_alone(command, tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path, tmp_path / "missing", tmp_path / "file"):
        assert len(automc(command, place, expect=2).splitlines()) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_following_a_run_loads_no_heavy_library(tmp_path):
    with (folder := RunFolder(tmp_path)).claim({}):
        folder.write_summary(replace(RUNNING, status="interrupted"))
    code = """import sys
from automc.cli._app import app
for arguments in (["--help"], ["status", "."], ["stop", "."], ["report", "."]):
    app(arguments, standalone_mode=False)
print({"torch", "ray", "mlflow", "optuna"} & sys.modules.keys())"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.splitlines()[-2:] == ["report.html", "set()"], done.stderr
    assert "The search was interrupted" in (tmp_path / "report.html").read_text()


def test_a_job_from_elsewhere_does_not_get_the_token(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        RunFolder(tmp_path).write_job(Job(f"http://127.0.0.1:{server.getsockname()[1]}", "automc-1"))
        assert "RAY_API_SERVER_ADDRESS" in automc("status", tmp_path)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_detach_explains_bad_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.yaml").write_text("seed: 1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dashboard = f"cluster.dashboard=http://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        for overrides, cause in [
            ([], "needs cluster.dashboard"),
            (["cluster.dashboard=module://x"], "must be a URL"),
            ([dashboard, "tracking.uri=http://me:secret@127.0.0.1"], "put it in the config file"),
        ]:
            said = automc("search", "net.yaml", "--detach", *overrides, expect=2)
            assert cause in said and "secret" not in said and len(said.splitlines()) == 1
        # In a process of its own, since Ray keeps the first token that it reads.
        monkeypatch.setenv("RAY_AUTH_TOKEN", "0" * 64)
        argv = [sys.executable, "-m", "automc", "search", "net.yaml", "--detach", dashboard]
        done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 2 and "no Ray dashboard answers" in done.stderr and "secret" not in done.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("own", ["", "3"])
def test_a_detached_driver_has_the_users_threads_and_not_rays(own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.yaml").write_text("seed: 1")
    (tmp_path / "python").write_text('#!/bin/sh\necho "$OMP_NUM_THREADS"')
    (tmp_path / "python").chmod(0o700)
    dashboard = Mock(url="http://head", own_node=lambda: "10.0.0.1")
    monkeypatch.setattr("automc.engine.service._control.Dashboard", lambda _: dashboard)
    monkeypatch.setattr("automc.engine.service._control.sys", SimpleNamespace(executable="./python"))
    monkeypatch.setenv("OMP_NUM_THREADS", own)
    automc("search", "net.yaml", "--detach", "cluster.dashboard=http://head")
    command, rays = dashboard.submit.call_args.args[1], os.environ | {"OMP_NUM_THREADS": "1"}
    assert subprocess.check_output(command, shell=True, env=rays, text=True).strip() == own


def test_windows_is_pointed_to_wsl(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.yaml").write_text("seed: 1")
    monkeypatch.setattr("automc.engine.service._interruptions.sys", SimpleNamespace(platform="win32"))
    for command in (["search", "net.yaml"], ["search", "net.yaml", "--detach"], ["status", "."], ["stop", "."]):
        assert "WSL" in automc(*command, expect=2)


def test_the_ui_finds_the_right_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, run_id in (("runs", "a1"), ("copy", "a1"), ("other", "b2")):
        with (folder := RunFolder(tmp_path / name / "net")).claim({}):
            folder.write_summary(Summary(mlflow=MlflowRun(f"sqlite:///{tmp_path}/runs/mlflow.db", "net", "a1")))
        with closing(sqlite3.connect(tmp_path / name / "mlflow.db")) as store:
            store.execute(f"CREATE TABLE runs AS SELECT '{run_id}' AS run_uuid, 3 AS experiment_id")
    for place, store in {"runs/net": "runs", "copy/net": "copy", "other/net": "runs", "other": "other"}.items():
        assert find_store(tmp_path / place)[0] == f"sqlite:///{tmp_path}/{store}/mlflow.db"
    assert find_store(None)[0] == f"sqlite:///{tmp_path}/runs/mlflow.db"
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in automc("ui", f"--port={taken.getsockname()[1]}", expect=2)
    (tmp_path / "runs/mlflow.db").unlink()
    assert "This run is not in" in automc("ui", "other/net", expect=2)

    folder.write_summary(Summary(mlflow=MlflowRun("http://127.0.0.1:1/", "net", "a1")))
    assert automc("ui", folder.path) == "http://127.0.0.1:1/#/runs/a1\n"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://me:secret@127.0.0.1:1")
    assert automc("ui").startswith("http://127.0.0.1:1/#/experiments")
