import copy
import json
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import automc
from automc.config import load_config
from automc.core import from_json
from automc.engine.cluster import _phases
from automc.store import LearnedCache
from automc.surrogates import Evidence
from tests.engine import toy
from tests.engine.runs import AUTOMC, accuracy_of, call, outputs_of, rows_of, summary_of
from tests.namespaces import isolated, two_nodes


@pytest.fixture
def snapshots(monkeypatch):
    """What Tune has written of its own state, after each phase."""
    found, run_phase = [], _phases.run_phase

    def watched(dispatcher, shared, placement, seconds, scratch, spared):
        whole = run_phase(dispatcher, shared, placement, seconds, scratch, spared)
        found.extend(file.read_text() for file in scratch.glob("*/experiment_state*.json"))
        return whole

    monkeypatch.setattr(_phases, "run_phase", watched)
    return found


def test_python_objects_a_closure_and_a_default_split(net, project, snapshots, monkeypatch):
    monkeypatch.setenv("AUTOMC_CACHE", str(project / "cache"))
    monkeypatch.delenv("AUTOMC_LEARN")
    # Preparing spreads, as it would for a large model on many cores.
    monkeypatch.setattr("automc.engine._onnx_run.OnnxRun._spreads_profiling", lambda _: True)
    net = copy.deepcopy(net).requires_grad_(False)
    before, price = copy.deepcopy(net.state_dict()), 8

    def reward(candidate, baseline):
        return math.sqrt(candidate.score) - price * candidate.size_bytes / baseline.size_bytes

    config = {"search": {"trials": 7, "time": "1h", "parallel": 1, "controller": "ddpg"}, "goal": {"max_drop": 0.3}}
    config["train"] = {"stop": {"steps": 16}}
    data = {"train": DataLoader(toy.load()["train"], batch_size=50, shuffle=True)}
    result = automc.search(config, model=net, data=data, reward=reward)

    assert result.status == "met"
    assert reward(result.best, result.baseline) > reward(result.baseline, result.baseline)
    assert result.best.trial in [entry.trial for entry in result.front]
    assert ["probably seen" in result.warnings[0], "standard error" in result.warnings[1]] == [True, True]
    assert "probably seen" in (project / "runs/search/report.html").read_text()
    assert {row["status"] for row in rows_of(project / "runs/search")} == {"completed"}
    assert rows_of(project / "runs/search")[-1]["fidelity"] == "long"
    assert "Forecast against outcome" in (project / "runs/search/report.html").read_text()
    (learned,) = LearnedCache().read(Evidence, without="")
    assert learned.is_usable and learned == from_json(
        Evidence, (project / "runs/search/evidence.json").read_bytes(), ""
    )
    assert learned.fine_tunes[-1][1] == pytest.approx(float(rows_of(project / "runs/search")[-1]["divergence"]), 1e-3)
    assert not any(parameter.requires_grad for parameter in net.parameters())
    torch.testing.assert_close(net.state_dict(), before)
    # Requests and reports hold whole models, and Tune takes minutes to write a large one as hex.
    names = ("OneShotRef", "Assignment", "TrialReport")
    assert {name for name in names for text in snapshots if name.encode().hex() in text} == {"OneShotRef"}

    inputs, _ = toy.examples(200, 5)
    small = automc.load("runs/search/best", model=toy.Net())
    assert (
        small(inputs).argmax(1).numpy() == outputs_of("runs/search/best/model.onnx", inputs).argmax(1)
    ).mean() > 0.95
    with pytest.raises(automc.InputError, match="passed from Python"):
        automc.load("runs/search/best", trust_code=True)
    with pytest.raises(automc.InputError):
        automc.load("runs/search/best", model=torch.nn.Linear(2, 2))
    with pytest.raises(automc.InputError, match=r"goal\.reward"):
        automc.search(config, model=net, data=data, reward=lambda candidate, baseline: candidate.score)


def test_too_little_time_gives_int8_and_says_how_much_pruning_needs(project):
    call("inspect", "toy.yaml")  # It caches the structure, which a second may be too short to find.
    result = automc.search({**load_config("toy.yaml").model_dump(include={"model", "data"}), "search": {"time": "1s"}})
    assert (result.int8.trial, result.trials.completed) == (1, 1)
    assert any("Pruning needs about search.time=" in warning for warning in result.warnings)
    assert (project / "runs/search" / result.int8.path / "model.onnx").stat().st_size < result.baseline.size_bytes / 2

    in_macs = call("search", "toy.yaml", "search.time=1s", "goal.minimize=macs", expect=3)
    assert "No trial fitted in the time. It needs about search.time=" in in_macs.output
    assert summary_of(project / "runs/toy")["int8"] is None


INTERRUPTED = """
import pathlib, subprocess, sys, time
from tests import namespaces

def trials():
    table = pathlib.Path("runs/toy/trials.csv")
    return len(table.read_text().splitlines()) - 1 if table.exists() else 0

namespaces.add_interface()
search, heard = subprocess.Popen(sys.argv[1:]), set()
while search.poll() is None and trials() < 3:
    heard.update(namespaces.listeners())
    time.sleep(0.5)
search.terminate()
print("RESULT", search.wait(), bool(heard), all("127.0.0.1" in each or each == "::1" for each in heard))
print("ATTEMPTS", namespaces.attempts_to_leave())
"""


def test_a_search_that_contacts_no_host_is_interrupted_and_resumes_to_its_nearest_miss(
    project, pytestconfig, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    run = project / "runs/toy"
    search = ["search", "toy.yaml", "goal.reward=toy.py:fewest_parameters", "goal.limits.params=20", "train.epochs=0"]
    # With factors, the smallest model also misses `max_drop`, by so much that it is not the nearest miss.
    search.append("space.low_rank=false")
    command = isolated([sys.executable, "-c", INTERRUPTED, *AUTOMC, *search])
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "RESULT 130 True True\nATTEMPTS 0" in done.stdout, done.stdout + done.stderr
    stopped, finished = summary_of(run), {(row["trial"], row["score"]) for row in rows_of(run)}
    assert stopped["status"] == "interrupted"

    call(*search, f"search.trials={len(finished) + 2}", expect=3)
    summary, rows = summary_of(run), rows_of(run)
    assert finished < {(row["trial"], row["score"]) for row in rows}
    assert len({row["trial"] for row in rows}) == len(rows) == len(finished) + 2
    assert {(row["status"], row["fidelity"]) for row in rows} == {("completed", "repaired")}
    assert summary["mlflow"] == stopped["mlflow"]
    assert summary["seconds"] > stopped["seconds"]

    assert (summary["status"], "goal.limits.params" in summary["reason"]) == ("unmet", True)
    assert summary["best"]["params"] == min(int(row["params"]) for row in rows)
    for row in rows:
        reward = float(row["score"]) - 50 * int(row["params"]) / summary["baseline"]["params"]
        assert float(row["reward"]) == pytest.approx(reward, abs=1e-3)


def test_hyperparameters_alone_train_from_scratch_and_survive_a_failing_choice(project):
    (project / "tune.yaml").write_text(
        """
        model: {source: "toy.py:Net", args: {width: {choices: [8, 16, -1]}}}
        data: {source: "toy.py:load", image: {size: {choices: [8, 6]}}}
        goal: {maximize: score}
        space: none
        train: {epochs: 3, optimizer: adamw, lr: {low: 1e-4, high: 1e-1, log: true}}
        search: {time: 1h, trials: 5, parallel: 1, controller: random}
        """
    )
    call("search", "tune.yaml")
    run = project / "runs/tune"
    summary, rows = summary_of(run), rows_of(run)
    assert (len(rows), {row["origin"] for row in rows}) == (5, {"random"})
    assert {row["model.args.width"] for row in rows if row["status"] == "failed"} == {"-1"}
    assert summary["best"]["score"] == pytest.approx(
        max(float(row["score"] or 0) for row in [*rows, summary["baseline"]])
    )
    assert summary["best"]["score"] > 80
    winner, overrides = (
        load_config(run / "best-config.yaml"),
        json.loads((run / "best/policy.json").read_text())["overrides"],
    )
    assert (winner.hyperparameters(), winner.train.lr) == ((), overrides["train.lr"])
    assert automc.load(run / "best", trust_code=True).head.in_features == winner.model.args["width"]
    assert summary["baseline"]["score"] == pytest.approx(
        accuracy_of(run / "baseline/model.onnx", *toy.examples(400, 1))
    )


# Each worker refuses to train unless it is one of two, on two machines.
SPY = """
import os
import torch
import torch.distributed as dist
from toy import Net

class Spy(Net):
    def forward(self, x):
        if self.training and torch.is_grad_enabled() and dist.is_initialized():
            networks = [None] * dist.get_world_size()
            dist.all_gather_object(networks, os.readlink("/proc/self/ns/net"))
            assert (len(networks), len(set(networks)), len(x)) == (2, 2, 32), networks
            self.blocks.ran_on_workers.fill_(1)
        return super().forward(x)

def build():
    model = Spy()
    model.load_state_dict(torch.load("toy.pt"))
    model.head.bias.data[0] += 8  # Training must gain something, or the weights that it started from are kept.
    model.blocks.register_buffer("ran_on_workers", torch.zeros(()))
    return model
"""


def test_a_trial_trains_on_ray_train_workers_across_two_nodes(project):
    """Ray Train on one private node is in tests/trainers."""
    (project / "spy.py").write_text(SPY)
    settings = ["toy.yaml", "model.source=spy.py:build", "model.weights=null", "methods.distill=false"]
    settings += ["train.workers=2", "train.epochs=4", "search.trials=1", "goal.minimize=macs"]
    with two_nodes(project) as head:
        command = [*AUTOMC, "search", *settings, f"cluster.address={head.address}"]
        done = head.run(command, cwd=project, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stdout + done.stderr
    (row,) = rows_of(project / "runs/toy")
    assert (row["status"], row["fidelity"]) == ("completed", "short"), row["error"]
    assert load_file(project / "runs/toy/front/trial-1/model.safetensors")["blocks.ran_on_workers"] == 1
