import math
import multiprocessing
import os
import random
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote
from urllib.request import url2pathname

import mlflow
import numpy as np
import onnx
import pytest
from mlflow.store.db.utils import _get_latest_schema_revision

from automc.config import dump_config, load_config
from automc.core import Artifact, InputError, LayerPolicy, Manifest, MlflowRun, ModelFile, Policy, Summary
from automc.store import RunFolder
from automc.tracking import MlflowLog, send_unsent
from automc.tracking.mlflow import _artifacts
from automc.tracking.mlflow._store import _ANSWER_SECONDS
from tests.tracking.servers import automc_ui

PATIENCE = 240
MODEL = '<ir_version: 9, opset_import: ["": 18]> net (float[N, 3] x) => (float[N, 3] y) { y = Add(x, x) }'


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All tests share one store, which takes seconds to create."""
    return tmp_path_factory.mktemp("mlflow") / "my runs? 100%20 #1"


@pytest.fixture
def folder(runs, request, tmp_path, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.chdir(tmp_path)
    folder = RunFolder(runs / request.node.name)
    with folder.claim({}):
        onnx_file = onnx.parser.parse_model(MODEL).SerializeToString()
        folder.keep("1", Artifact(ModelFile(onnx_file), ModelFile(b"weights"), Policy(), Manifest()))
        folder.set_best("1")
        folder.write_text("report.html", "<p>")
        yield folder


def send(folder, trials, summary, previous=None, params=None, experiment=None):
    log = MlflowLog(None, folder.path, "net", previous, experiment)
    log.start(params or {}, trials, ["stem", "block.conv", "block2.conv"])
    assert log.finish(summary, PATIENCE) is None
    return log.run


def read(run):
    client = mlflow.MlflowClient(run.uri)
    parent = client.get_run(run.run_id)
    children = client.search_runs([parent.info.experiment_id], f"tags.mlflow.parentRunId = '{run.run_id}'")
    return client, parent, sorted(children, key=lambda child: int(child.data.tags["trial"]))


def download(run, name):
    return f"{url2pathname(run.info.artifact_uri.removeprefix('file://'))}/{name}"


def search_in_a_process(path, trials, barrier):
    with (folder := RunFolder(path)).claim({}):
        barrier.wait()
        folder.write_summary(Summary(mlflow=send(folder, trials, Summary(status="failed"))))


def test_two_processes_create_the_store_at_once(runs, trials):
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(2)
    searches = [context.Process(target=search_in_a_process, args=(runs / f"{n}", trials[:n], barrier)) for n in (1, 2)]
    for search in searches:
        search.start()
    for search in searches:
        search.join()
    assert [search.exitcode for search in searches] == [0, 0]
    found = [read(RunFolder(runs / name).summary().mlflow) for name in "12"]
    assert [(parent.info.status, len(children)) for _, parent, children in found] == [("FAILED", 1), ("FAILED", 2)]
    assert (runs / "mlflow.db").is_file()


def test_a_search_is_a_parent_with_children_and_a_model(folder, trials, summary, tmp_path, capfd):
    before = dict(os.environ), mlflow.is_tracking_uri_set()
    run = send(folder, trials, summary, params={"search": {"time": "5m"}, "tracking.uri": "http://me:secret@host"})
    assert capfd.readouterr() == ("", "")
    assert (dict(os.environ), mlflow.is_tracking_uri_set()) == before and mlflow.active_run() is None
    assert not list(tmp_path.iterdir())

    client, parent, children = read(run)
    assert parent.data.params == {"search.time": "5m", "tracking.uri": "http://host"}
    assert (parent.info.status, parent.data.metrics["speedup"]) == ("FINISHED", 2.5)
    assert [child.info.status for child in children] == ["FINISHED", "FINISHED", "KILLED", "FAILED"]
    best = children[1].data
    assert best.params.items() >= {"layers.stem.bits": "8", "removed_blocks": "block", "train.lr": "0.003"}.items()
    assert [child.data.params["layers.block.conv.channels"] for child in children] == ["32", "0", "0", "0"]
    curve = client.get_metric_history(children[1].info.run_id, "validation_score")
    assert [(point.step, point.value) for point in curve] == [(64, 90.0), (128, 92.0)]
    assert best.metrics.items() >= {"score": 92.5, "speedup": 2.5, "reward": 0.9, "loss": 0.5}.items()
    assert best.tags.items() >= {"best": "true", "front": "true", "fidelity": "long", "estimate": "false"}.items()
    assert children[3].data.tags["error"] == trials[3].error
    assert Path(download(children[3], "traceback.txt")).read_text() == trials[3].traceback
    assert [(child.info.run_name, child.data.tags["result"]) for child in children[1:]] == [
        ("trial-1 (best)", "best"),
        ("trial-2 (estimate)", "trial stopped"),
        ("trial-3", "trial failed"),
    ]
    assert "the best is trial 1, 2.50×" in parent.data.tags["mlflow.note.content"]
    assert Path(download(children[1], "model.safetensors")).read_bytes() == b"weights"
    stored = list((folder.path.parent / "mlflow-artifacts").rglob("model.onnx"))
    assert len(stored) >= 3 and sum(file.samefile(folder.path / "best/model.onnx") for file in stored) == 3
    assert {file.path for file in client.list_artifacts(run.run_id)} == {"best", "report.html", "summary.json"}

    (output,) = parent.outputs.model_outputs
    assert {metric.key: metric.value for metric in client.get_logged_model(output.model_id).metrics}["speedup"] == 2.5
    # MLflow cannot load in place from a path as odd as this store's, so it is given a plain one to copy to.
    location = client.get_logged_model(output.model_id).artifact_location
    model = mlflow.pyfunc.load_model(location, dst_path=str(tmp_path))
    assert model.metadata.signature.inputs.inputs[0].shape == (-1, 3)
    assert model.predict(np.ones((2, 3), np.float32))["y"].tolist() == [[2, 2, 2]] * 2


def test_a_resume_catches_up_without_duplicates(folder, trials, summary):
    early = replace(summary, status="interrupted", best=summary.baseline)
    first = send(folder, trials[:2], early, params={"search.time": "5m"})
    assert read(first)[1].info.status == "KILLED"

    log = MlflowLog(None, folder.path, "net", first)
    log.start({"search.time": "9m"}, trials[:3])
    log.record(trials[3])
    log.record(replace(trials[1], metrics=replace(trials[1].metrics, latency_ms=1.25)))
    assert log.finish(summary, PATIENCE) is None and log.run == first
    client, parent, children = read(first)
    assert ["best" in child.data.tags for child in children] == [False, True, False, False]
    assert children[1].data.metrics["latency_ms"] == 1.25
    assert len(client.get_metric_history(children[1].info.run_id, "loss")) == 2
    assert len(client.get_metric_history(children[0].info.run_id, "score")) == 1
    assert parent.data.tags["resumed.search.time"] == "9m" and len(parent.outputs.model_outputs) == 1


def test_the_final_timing_reaches_every_trial(folder, trials, summary):
    slower = replace(summary, baseline=replace(summary.baseline, latency_ms=6.0))
    best = replace(summary.best, test_score=91.0)
    children = read(send(folder, trials[1:3], replace(slower, best=best, front=(best,))))[2]
    assert [child.data.metrics["latency_ms"] for child in children] == pytest.approx([2.4, 2.4])
    assert [child.data.metrics.get("test_score") for child in children] == [91.0, None]


def test_a_copy_gets_its_own_record_and_a_renamed_folder_keeps_its(folder, trials):
    stopped = Summary(status="interrupted")
    first = send(folder, trials[:2], stopped)
    copy = RunFolder(shutil.copytree(folder.path, Path(f"{folder.path}-copy")))
    second = send(copy, [*trials[:2], trials[3]], stopped, first)
    assert send(folder, trials[:3], stopped, first) == first != second
    assert [[child.data.tags["trial"] for child in read(run)[2]] for run in (first, second)] == [[*"012"], [*"013"]]

    renamed = RunFolder(copy.path.rename(f"{folder.path}-renamed"))
    assert send(renamed, trials, stopped, second) == second
    # A copy on another machine may have the same path, and is known by the trials that it lacks.
    assert send(renamed, trials[:2], stopped, second) not in (first, second)


def test_the_artifacts_follow_a_project_that_is_moved(folder, trials, summary, tmp_path):
    send(folder, [], Summary(status="failed"))
    old = RunFolder(tmp_path / "old" / "net")
    shutil.copytree(folder.path, old.path)
    shutil.copy(folder.path.parent / "mlflow.db", old.path.parent)
    (tmp_path / "old" / "mlflow-artifacts").mkdir()
    first = send(old, trials[:1], replace(summary, best=None))
    new = RunFolder((tmp_path / "old").rename(tmp_path / "new") / "net")
    _, parent, _ = read(send(new, trials, summary, first))
    assert parent.info.run_id == first.run_id and not (tmp_path / "old").exists()
    assert {file.name for file in Path(download(parent, "")).iterdir()} == {"best", "report.html", "summary.json"}


def test_a_deleted_experiment_is_restored_and_can_be_named(folder, trials, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from the environment")
    assert send(folder, [], Summary(status="failed")).experiment == "from the environment"
    first = send(folder, trials[:1], Summary(status="interrupted"), experiment="/team/nets")
    read(first)[0].delete_experiment(first.experiment_id)
    assert send(folder, trials[:2], Summary(status="interrupted"), first, experiment="/team/nets") == first
    assert first.experiment == "/team/nets" and len(read(first)[2]) == 2


def test_only_automcs_own_database_is_migrated(folder, trials, tmp_path, monkeypatch):
    send(folder, [], Summary(status="failed"))
    own = RunFolder(shutil.copytree(folder.path, tmp_path / "own" / "net"))
    for copy in ("own/mlflow.db", "team.db"):
        shutil.copy(folder.path.parent / "mlflow.db", tmp_path / copy)
    # The next release of MLflow: its migrations, and one more.
    shutil.copytree(Path(mlflow.__file__).parent / "store/db_migrations", tmp_path / "store/db_migrations")
    (tmp_path / "store/db_migrations/versions/next.py").write_text(
        f"from alembic import op\nrevision, down_revision = 'next', '{_get_latest_schema_revision()}'\n"
        "def upgrade(): op.execute('ALTER TABLE runs ADD COLUMN later TEXT')"
    )
    monkeypatch.setattr("mlflow.store.db.utils._get_package_dir", lambda: str(tmp_path))
    assert len(read(send(own, trials, Summary(status="failed")))[2]) == 4
    log = MlflowLog(f"sqlite:///{tmp_path}/team.db", folder.path, "net", None)
    assert "out-of-date database schema" in log.finish(Summary(status="failed"), PATIENCE)


@pytest.mark.parametrize(
    ("uri", "cause"),
    [("file:./mlruns", "sqlite:///"), ("file:///tmp/runs", "sqlite:///"), ("mlruns", "sqlite:///"),
     ("databricks", "tracking.experiment"), ("databricks://profile", "tracking.experiment")],
)  # fmt: skip
def test_a_store_that_can_never_work_is_refused_at_once(uri, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        MlflowLog(uri, tmp_path, "net", None)


def test_a_command_leaves_mlflow_to_a_process_that_ends_with_it(folder, trials, summary):
    for trial in trials:
        folder.append(trial)
    folder.write_summary(summary)
    code = """import pathlib, sys, psutil
from automc.store import RunFolder
from automc.tracking import MlflowLog
folder = RunFolder(pathlib.Path(sys.argv[1]))
log = MlflowLog(None, folder.path, "net", None)
log.start({}, folder.trials())
print(log.finish(folder.summary(), 240), "mlflow" in sys.modules, psutil.Process().children(), log.run.run_id)"""
    done = subprocess.run([sys.executable, "-c", code, folder.path], capture_output=True, text=True)
    *outcome, run_id = done.stdout.split()
    assert outcome == ["None", "False", "[]"] and not done.stderr
    _, parent, children = read(MlflowRun(f"sqlite:///{quote(str(folder.path.parent))}/mlflow.db", "net", run_id))
    assert len(children) == 4 and parent.data.tags["model_uri"]


def test_a_parent_that_is_gone_is_made_again(folder, trials):
    run = send(folder, trials[:1], Summary(status="interrupted"), MlflowRun("sqlite:///old.db", "net", "0" * 32))
    assert run.run_id != "0" * 32 and len(read(run)[2]) == 1


def test_a_kill_before_the_parent_is_noted_gives_no_second_parent(folder, trials):
    first = send(folder, trials[:1], Summary(status="interrupted"))
    assert send(folder, trials[:2], Summary(status="interrupted")) == first and len(read(first)[2]) == 2
    with folder.claim({"seed": "another search"}):
        assert send(folder, [], Summary(status="interrupted")) != first


def test_any_name_and_any_number_fit(folder, trials):
    rng = random.Random(0)
    names = {"".join(rng.choices("a./[(é\n", k=rng.choice([1, 2, 3, 300]))) for _ in range(80)}
    policy = Policy(layers=dict.fromkeys(names, LayerPolicy(4)), overrides={"..": "x" * 9000})
    trial = replace(trials[1], policy=policy, error="e" * 9000, reward=-math.inf, losses=((1, math.nan),))
    (child,) = read(send(folder, [trial], Summary(status="failed")))[2]
    assert len(child.data.params) == 4 * len(names) + 2


def test_what_a_broken_store_missed_is_sent_later(folder, trials, tmp_path):
    send(folder, [], Summary(status="failed"))
    (tmp_path / "store").touch()
    uri = f"sqlite:///{quote(str(tmp_path / 'store' / 'mlflow.db'))}"
    broken, mended = (MlflowLog(uri, folder.path, "net", None) for _ in range(2))
    mended.start({}, trials[:1])
    assert "lacks part of this search" in broken.finish(Summary(status="failed"), PATIENCE)
    # In one step: the other log may still be trying, and would make a folder in the gap.
    (tmp_path / "link").symlink_to(folder.path.parent)
    (tmp_path / "link").replace(tmp_path / "store")
    mended.record(trials[1])
    assert mended.finish(Summary(status="failed"), PATIENCE) is None
    assert len(read(mended.run)[2]) == 2


def test_a_silent_server_stalls_nothing(folder, trials, summary, monkeypatch):
    # Without retries, the abandoned thread ends when the socket closes.
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    previous = MlflowRun("http://127.0.0.1", "net", "0" * 32)
    with socket.create_server(("127.0.0.1", 0)) as server:
        started = time.monotonic()
        log = MlflowLog(f"http://me:secret@127.0.0.1:{server.getsockname()[1]}", folder.path, "net", previous)
        log.start({}, trials)
        warning = log.finish(summary, 0.5)
        assert time.monotonic() - started < _ANSWER_SECONDS
    assert "more than 0.5 s" in warning and "secret" not in warning
    assert log.run == previous


def test_a_hung_server_is_given_up_on_long_before_the_budget(folder, summary, monkeypatch):
    monkeypatch.setattr("automc.tracking.mlflow._worker._PATIENCE_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        log = MlflowLog(f"http://127.0.0.1:{server.getsockname()[1]}", folder.path, "net", None)
        assert log.finish(summary, 3600).endswith("it stopped answering")


def test_a_server_that_was_down_gets_the_record_later(folder, trials, summary):
    send(folder, [], Summary(status="failed"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    uri = f"http://127.0.0.1:{port}"
    log = MlflowLog(uri, folder.path, summary.name, None)
    log.start({}, trials[1:])
    for trial in trials:
        folder.append(trial)
    folder.write_text("config.yaml", dump_config(load_config({"search": {"time": "5m"}})))
    folder.write_summary(replace(summary, warnings=("Few rows.", log.finish(summary, PATIENCE))))
    still_down = send_unsent(folder, uri).warnings
    assert len(still_down) == 2 and "lacks part" in still_down[1] and "refused" in still_down[1]

    with automc_ui(folder.path.parent, f"--port={port}"):
        sent = send_unsent(folder, uri)
        assert sent == folder.summary() and sent.warnings == ("Few rows.",)
        _, parent, children = read(sent.mlflow)
    assert (parent.info.status, parent.data.params["search.time"]) == ("FINISHED", "300.0")
    assert [child.data.params["layers.block.conv.channels"] for child in children] == ["0"] * 3
    assert parent.data.tags["model_uri"] and send_unsent(folder, uri) == sent


def test_a_logged_model_requires_the_build_of_onnx_runtime_that_is_installed(monkeypatch):
    def version(name):
        if name != "onnxruntime-gpu":
            raise _artifacts.PackageNotFoundError(name)
        return "1.32.0"

    monkeypatch.setattr(_artifacts, "version", version)
    monkeypatch.setattr(_artifacts, "packages_distributions", lambda: {"onnxruntime": ["onnxruntime-gpu"]})
    assert _artifacts._requirement("onnxruntime") == "onnxruntime-gpu==1.32.0"
