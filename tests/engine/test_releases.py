"""What users stored with an earlier release opens whole, and resumes."""

import json
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import automc
from automc.config import load_config
from automc.core import UserObjects
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._training_setup import searched_hyperparameters, set_up_training
from tests.engine.runs import AN_HOUR, accuracy_of, call, outputs_of, rows_of, summary_of, trials_here

RELEASES = Path(__file__).parents[1] / "releases"

SCRIPTED = sorted(path.parent.name for path in RELEASES.glob("[0-9]*/table.yaml"))


def test_a_run_of_the_first_release_opens_and_resumes_on_other_hardware(tmp_path, monkeypatch):
    shutil.copytree(RELEASES / "first", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run, log = tmp_path / "run", tmp_path / "run/trials.jsonl"
    assert "The goal was met" in call("search", "table.yaml", "output=run").output
    automc.export(automc.load(run / "best", trust_code=True), "again.onnx")
    (slot,) = onnxruntime.InferenceSession("again.onnx").get_inputs()
    inputs = torch.randn(8, *slot.shape[1:], generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(outputs_of("again.onnx", inputs), outputs_of(run / "best/model.onnx", inputs), atol=1e-5)

    log.write_text(log.read_text().replace(summary_of(run)["hardware"], "another CPU"))
    call("search", "table.yaml", "output=run", "search.trials=4", "search.parallel=1", AN_HOUR)
    summary, rows = summary_of(run), {row["trial"]: row for row in rows_of(run)}
    assert (len(rows), "timed on another CPU" in summary["warnings"][-1]) == (4, True)
    assert (rows["2"]["hardware"], float(rows["2"]["speedup"])) == ("another CPU", pytest.approx(1.0129, abs=1e-3))
    assert {rows[str(entry["trial"])]["hardware"] for entry in summary["front"] if entry["trial"]} == {
        summary["hardware"]
    }


def test_the_starters_run_of_release_0_2_0_opens_and_resumes_with_the_space_that_it_had(tmp_path, monkeypatch):
    shutil.copytree(RELEASES / "0.2.0", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run, command = tmp_path / "run", ["search", "config.yaml", "output=run", "train.stop.steps=30"]
    stored, rows = summary_of(run), rows_of(run)
    assert "the best is trial 3" in call(*command, "search.trials=6", "search.time=100s").output
    call("report", "run")
    assert "The goal was met" in (run / "report.html").read_text()

    validation = runpy.run_path("data.py")["load"]()["validation"]
    for entry in stored["front"]:
        model = automc.load(run / entry["path"], model=runpy.run_path("model.py")["DigitsNet"]())
        automc.export(model, "again.onnx")
        assert accuracy_of("again.onnx", validation.images, validation.labels) == pytest.approx(entry["score"], abs=0.8)

    call(*command, "search.trials=10", "search.parallel=1", AN_HOUR)
    summary, extended = summary_of(run), rows_of(run)
    assert [(row["trial"], row["score"]) for row in extended[:6]] == [(row["trial"], row["score"]) for row in rows]
    assert (len(extended), summary["trials"]["failed"], extended[-1]["fidelity"]) == (10, 0, "long")
    assert summary["int8"]["trial"] == 7
    points = [json.loads(line)["trial"]["point"] for line in (run / "trials.jsonl").read_text().splitlines()]
    assert len({frozenset(point.keys() - {"train.lr"}) for point in points if point}) == 1


@pytest.mark.parametrize("release", SCRIPTED)
def test_a_run_of_a_later_release_opens_reports_loads_and_resumes(release, tmp_path, monkeypatch):
    shutil.copytree(RELEASES / release, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    run, command = tmp_path / "run", ["search", "table.yaml", "output=run"]
    stored, rows = summary_of(run), rows_of(run)
    assert rows[-1]["fidelity"] == "long"
    assert f"the best is trial {stored['best']['trial']}" in call(*command).output
    call("report", "run")
    assert f"trial {rows[-1]['trial']}" in (run / "report.html").read_text()

    table = torch.from_numpy(np.loadtxt("validation.csv", np.float32, delimiter=",", skiprows=1))
    for entry in (stored["best"], *stored["front"]):
        automc.export(automc.load(run / entry["path"], trust_code=True), "again.onnx")
        assert accuracy_of("again.onnx", table[:, :-1], table[:, -1]) == pytest.approx(entry["score"])

    call(*command, f"search.trials={len(rows) + 1}")
    *kept, added = rows_of(run)
    assert [(row["trial"], row["score"]) for row in kept] == [(row["trial"], row["score"]) for row in rows]
    assert (added["status"], summary_of(run)["status"]) == ("completed", "met")


def test_an_int8_model_of_release_0_2_0_with_padding_and_a_gate_exports_again(tmp_path):
    folder = RELEASES / "0.2.0-padded"
    project = runpy.run_path(str(folder / "model.py"))
    automc.export(automc.load(folder / "best", model=project["Net"]()), tmp_path / "again.onnx")
    images = project["load"]()["train"].tensors[0]
    stored, again = outputs_of(folder / "best/model.onnx", images), outputs_of(tmp_path / "again.onnx", images)
    assert np.abs(again - stored).max() < 0.05 * np.abs(stored).max()


@pytest.mark.parametrize(
    ("rates", "low"), [([], 3e-4), ([4e-4, 2e-3], 3e-4), ([5e-5, 2e-4], 3e-5), ([9e-7**0.5 / 10, 8e-4], 3e-5)]
)
def test_a_resumed_run_keeps_the_learning_rates_that_it_began_with(project, rates, low):
    config = load_config("toy.yaml", ["train.optimizer=adamw"])
    workload, _ = trials_here(config, UserObjects())
    training = set_up_training(load_inputs(config, UserObjects()), workload, set(), rates)
    (searched,) = searched_hyperparameters(replace(workload, training=training))
    assert searched.low == pytest.approx(low)
