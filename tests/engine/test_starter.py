"""A newcomer's path: a wheel, `automc init`, `automc search`, and the result in use, all outside the checkout."""

import compileall
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mlflow import MlflowClient
from safetensors.torch import load_file

from automc.cli.starter.data import load
from tests.engine.runs import AN_HOUR, AUTOMC, accuracy_of, rows_of, summary_of
from tests.manual import examples

CHECKOUT = Path(__file__).parents[2]
SEARCH = [*AUTOMC, "search", "my starter/config.yaml", AN_HOUR, "search.trials=8", "train.stop.steps=20"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("a newcomer")


@pytest.fixture(scope="module")
def call(home):
    def call(*argv, expect=0):
        environment = os.environ | {"PYTHONPATH": str(home / "installed")}
        environment.pop("MLFLOW_TRACKING_URI", None)
        done = subprocess.run(argv, cwd=home, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    shutil.copytree(CHECKOUT / "automc", home / "source/automc")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, home / "source")
    call(sys.executable, "-m", "build", "--wheel", "--no-isolation", "source")
    shutil.unpack_archive(next(home.glob("source/dist/*.whl")), home / "installed", "zip")
    compileall.compile_dir(home / "installed", quiet=1)
    assert str(home / "installed") in call(sys.executable, "-c", "import automc; print(automc.__file__)").stdout
    return call


@pytest.fixture(scope="module")
def searched(call):
    assert "automc search 'my starter/config.yaml'" in call(*AUTOMC, "init", "my starter").stdout
    return call(*SEARCH)


@pytest.fixture
def run(home, searched):
    return home / "runs/digits"


def test_the_starter_is_accurate_on_digits_that_it_has_not_seen(run):
    splits = load().values()
    assert summary_of(run)["baseline"]["score"] >= 97
    assert len({image.numpy().tobytes() for split in splits for image, _ in split}) == sum(map(len, splits)) == 1797


def test_the_summary_tells_the_truth_about_every_file(run):
    summary, data = summary_of(run), load()
    assert (summary["status"], summary["format"]) == ("met", 1)
    for entry in (summary["baseline"], summary["best"], summary["int8"], *summary["front"]):
        file = run / entry["path"] / "model.onnx"
        assert entry["size_bytes"] == file.stat().st_size
        for key, split in (("score", "validation"), ("test_score", "test")):
            assert entry[key] == pytest.approx(accuracy_of(file, data[split].images, data[split].labels))
    assert summary["best"]["score"] >= summary["baseline"]["score"] - 2
    assert {path.name for path in (run / "front").iterdir()} == {
        Path(each["path"]).name for each in (summary["int8"], *summary["front"])
    }
    assert summary["best"]["latency_ms"] <= summary["int8"]["latency_ms"]
    assert "met" in (run / "report.html").read_text()


def test_the_terminal_shows_progress_and_none_of_rays_noise(searched, run):
    lines = searched.stderr.splitlines()
    assert sum("best: trial" in line and "left]" in line for line in lines) == len(rows_of(run))
    assert [line for line in lines if not line.startswith(("[", "Warning:"))] == []
    assert "The goal was met" in searched.stdout


def test_every_trial_is_a_row_and_a_child_run(run):
    summary, rows = summary_of(run), rows_of(run)
    assert len(rows) == sum(summary["trials"].values()) == 8
    assert summary["trials"]["failed"] == 0
    assert {row["origin"] for row in rows} >= {"int8", "solver", "finish"}
    assert min(int(row["macs"]) for row in rows) < summary["baseline"]["macs"]
    client = MlflowClient(summary["mlflow"]["uri"])
    parent = client.get_run(summary["mlflow"]["run_id"])
    children = client.search_runs([parent.info.experiment_id], f"tags.`mlflow.parentRunId` = '{parent.info.run_id}'")
    assert sorted(child.data.metrics["score"] for child in children) == pytest.approx(
        sorted(float(row["score"]) for row in rows), abs=1e-3
    )
    assert all({"layers.stem.0.channels", "layers.stem.0.bits"} <= child.data.params.keys() for child in children)
    assert "best/model.onnx" in [file.path for file in client.list_artifacts(parent.info.run_id, "best")]


REBUILD = """
import json, torch, automc
from automc.cli.starter.data import load
from automc.cli.starter.model import DigitsNet

small = automc.load("runs/digits/best", model=DigitsNet())
torch.testing.assert_close(small.state_dict(), automc.load("runs/digits/best", trust_code=True).state_dict())
inputs, labels = load()["validation"].images, load()["validation"].labels
accuracy = 100 * (small(inputs).argmax(1) == labels).float().mean().item()
torch.nn.functional.cross_entropy(small.train()(inputs), labels).backward()
params = sum(each.numel() for each in small.parameters() if each.grad is not None)
print(json.dumps({"accuracy": accuracy, "params": params, "keys": sorted(small.state_dict())}))
"""


@pytest.fixture(scope="module")
def printed(call, searched):
    """The lines of one fresh process, which rebuilds the result and then deploys it in each of the manual's ways."""
    to_tflite = 'automc.export(automc.load("runs/digits/best", trust_code=True), "model.tflite")'
    found = "import numpy; print(numpy.array([*outputs.values()] if isinstance(outputs, dict) else outputs).argmax())"
    ways = [*examples("docs/deployment.md", "python"), *examples("docs/outputs.md", "python")]
    ways = [way.replace("runs/digits/best/model.tflite", "model.tflite") + found for way in ways]
    return call(sys.executable, "-c", "\n".join([REBUILD, to_tflite, *ways])).stdout.splitlines()


def test_a_fresh_process_rebuilds_the_trainable_model(run, printed):
    rebuilt, best = json.loads(printed[0]), summary_of(run)["best"]
    assert rebuilt["accuracy"] == pytest.approx(best["score"], abs=2)
    assert rebuilt["params"] == best["params"]
    assert sorted(load_file(run / "best/model.safetensors")) == rebuilt["keys"]


def test_the_manuals_ways_to_deploy_it_agree(printed):
    assert (len(printed[1:]), len(set(printed[1:]))) == (4, 1)


def test_a_finished_search_only_prints_its_result_again(run, call, searched):
    before = (run / "trials.jsonl").read_bytes()
    assert call(*SEARCH).stdout == searched.stdout
    assert (run / "trials.jsonl").read_bytes() == before
