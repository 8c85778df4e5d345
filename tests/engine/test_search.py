import copy
import json
import math
import signal
import subprocess
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

import automc
from automc.config import load_config
from automc.engine.cluster import _phases
from tests.engine import toy
from tests.engine.runs import AUTOMC, accuracy_of, call, outputs_of, rows_of, search, summary_of
from tests.namespaces import isolated, two_nodes


def test_python_objects_a_closure_and_a_default_split(net, project):
    net = copy.deepcopy(net).requires_grad_(False)
    before, price = copy.deepcopy(net.state_dict()), 8

    def reward(candidate, baseline):
        return math.sqrt(candidate.score) - price * candidate.size_bytes / baseline.size_bytes

    config = {"search": {"trials": 7, "time": "100s", "controller": "ddpg"}, "goal": {"max_drop": 0.3}}
    data = {"train": DataLoader(toy.load()["train"], batch_size=50, shuffle=True)}
    result = automc.search(config, model=net, data=data, reward=reward)

    assert result.status == "met"
    assert reward(result.best, result.baseline) > reward(result.baseline, result.baseline)
    assert result.best.trial in [entry.trial for entry in result.front]
    assert ["probably seen" in result.warnings[0], "standard error" in result.warnings[1]] == [True, True]
    assert "probably seen" in (project / "runs/search/report.html").read_text()
    assert {row["status"] for row in rows_of(project / "runs/search")} == {"completed"}
    assert rows_of(project / "runs/search")[-1]["fidelity"] == "long"
    assert not any(parameter.requires_grad for parameter in net.parameters())
    torch.testing.assert_close(net.state_dict(), before)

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


def test_tune_is_left_with_no_request_or_report_to_write_into_its_snapshot(project, monkeypatch):
    """They hold whole models, and writing a large one as hex took a search past its time."""
    snapshots, run_phase = [], _phases.run_phase

    def watched(dispatcher, shared, placement, seconds, scratch, spared):
        whole = run_phase(dispatcher, shared, placement, seconds, scratch, spared)
        snapshots.extend(file.read_text() for file in scratch.glob("*/experiment_state*.json"))
        return whole

    monkeypatch.setattr(_phases, "run_phase", watched)
    call("search", "toy.yaml", "search.trials=4", "train.epochs=0", "goal.minimize=size")
    (snapshot,) = snapshots
    assert [name.encode().hex() in snapshot for name in ("OneShotRef", "Assignment", "TrialReport")] == [
        True,
        False,
        False,
    ]


WATCHED = """
import subprocess, sys, time
from tests import namespaces

namespaces.add_interface()
search, heard = subprocess.Popen(sys.argv[1:]), set()
while search.poll() is None:
    heard.update(namespaces.listeners())
    time.sleep(0.2)
print("RESULT", search.returncode, bool(heard), all("127.0.0.1" in each or each == "::1" for each in heard))
print("ATTEMPTS", namespaces.attempts_to_leave())
"""


def test_an_impossible_goal_keeps_the_nearest_miss_and_no_other_host_is_contacted(project, pytestconfig, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    settings = ["goal.reward=toy.py:fewest_parameters", "goal.limits.params=20", "search.trials=4", "train.epochs=0"]
    command = isolated([sys.executable, "-c", WATCHED, *AUTOMC, "search", "toy.yaml", *settings])
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert "RESULT 3 True True\nATTEMPTS 0" in done.stdout, done.stdout + done.stderr
    summary, rows = summary_of(project / "runs/toy"), rows_of(project / "runs/toy")
    assert (summary["status"], "goal.limits.params" in summary["reason"]) == ("unmet", True)
    assert summary["best"]["params"] == min(int(row["params"]) for row in rows)
    for row in rows:
        reward = float(row["score"]) - 50 * int(row["params"]) / summary["baseline"]["params"]
        assert float(row["reward"]) == pytest.approx(reward, abs=1e-3)


def test_too_little_time_gives_int8_and_says_how_much_pruning_needs(project):
    result = automc.search({**load_config("toy.yaml").model_dump(include={"model", "data"}), "search": {"time": "1s"}})
    assert (result.int8.trial, result.trials.completed) == (1, 1)
    assert "Pruning needs about search.time=" in result.warnings[-1]
    assert (project / "runs/search" / result.int8.path / "model.onnx").stat().st_size < result.baseline.size_bytes / 2

    in_macs = call("search", "toy.yaml", "search.time=1s", "goal.minimize=macs", expect=3)
    assert "No trial fitted in the time. It needs about search.time=" in in_macs.output
    assert summary_of(project / "runs/toy")["int8"] is None


def test_an_interrupted_search_resumes_with_every_finished_trial(project):
    run, settings = project / "runs/toy", ["toy.yaml", "search.trials=14", "train.epochs=0", "goal.minimize=macs"]
    with subprocess.Popen([*AUTOMC, "search", *settings], stderr=subprocess.DEVNULL) as first:
        while first.poll() is None and not ((run / "trials.csv").exists() and len(rows_of(run)) >= 3):
            time.sleep(0.05)
        first.send_signal(signal.SIGTERM)
    assert (first.returncode, summary_of(run)["status"]) == (130, "interrupted")
    stopped, finished = summary_of(run), {(row["trial"], row["score"]) for row in rows_of(run)}

    search(*settings)
    summary, rows = summary_of(run), rows_of(run)
    assert finished < {(row["trial"], row["score"]) for row in rows}
    assert len({row["trial"] for row in rows}) == len(rows) == 14
    assert {(row["status"], row["fidelity"]) for row in rows} == {("completed", "repaired")}
    assert summary["mlflow"] == stopped["mlflow"]
    assert summary["seconds"] > stopped["seconds"]


def test_hyperparameters_alone_train_from_scratch_and_survive_a_failing_choice(project):
    (project / "tune.yaml").write_text(
        """
        model: {source: "toy.py:Net", args: {width: {choices: [8, 16, -1]}}}
        data: {source: "toy.py:load", image: {size: {choices: [8, 6]}}}
        goal: {maximize: score}
        space: none
        train: {epochs: 3, optimizer: adamw, lr: {low: 1e-4, high: 1e-1, log: true}}
        search: {time: 10m, trials: 12, controller: random}
        """
    )
    search("tune.yaml", "search.trials=8")
    search("tune.yaml")  # A larger budget extends it.
    run = project / "runs/tune"
    summary, rows = summary_of(run), rows_of(run)
    assert len(rows) == 12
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


# Each worker refuses to train unless it is one of two, on as many machines as the test expects.
SPY = """
import os
import torch
import torch.distributed as dist
from toy import Net

class Spy(Net):
    def __init__(self, machines):
        super().__init__()
        self.machines = machines

    def forward(self, x):
        if self.training and torch.is_grad_enabled() and dist.is_initialized():
            networks = [None] * dist.get_world_size()
            dist.all_gather_object(networks, os.readlink("/proc/self/ns/net"))
            assert (len(networks), len(set(networks)), len(x)) == (2, self.machines, 32), networks
            self.blocks.ran_on_workers.fill_(1)
        return super().forward(x)

def build(machines):
    model = Spy(machines)
    model.load_state_dict(torch.load("toy.pt"))
    model.head.bias.data[0] += 8  # Training must gain something, or the weights that it started from are kept.
    model.blocks.register_buffer("ran_on_workers", torch.zeros(()))
    return model
"""


@pytest.mark.parametrize("machines", [1, 2])
def test_a_trial_trains_on_two_ray_train_workers(project, machines):
    (project / "spy.py").write_text(SPY)
    model = ["model.source=spy.py:build", "model.weights=null", f"model.args.machines={machines}"]
    settings = ["toy.yaml", *model, "train.workers=2", "train.epochs=4", "search.trials=1", "goal.minimize=macs"]
    settings.append("methods.distill=false")
    if machines == 1:
        search(*settings)
    else:
        with two_nodes(project) as head:
            command = [*AUTOMC, "search", *settings, f"cluster.address={head.address}"]
            done = head.run(command, cwd=project, capture_output=True, text=True, timeout=600)
            assert done.returncode == 0, done.stdout + done.stderr
    (row,) = rows_of(project / "runs/toy")
    assert (row["status"], row["fidelity"]) == ("completed", "short"), row["error"]
    assert load_file(project / "runs/toy/front/trial-1/model.safetensors")["blocks.ran_on_workers"] == 1
