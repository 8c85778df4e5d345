"""Plain int8 is in hand before anything that pruning needs, and a run that changes nothing says so."""

import json

import pytest
import torch
from torch import nn

import automc
from tests.engine import toy
from tests.engine.runs import call, rows_of, summary_of

BREAKS_IN_TRIALS = """
import os
import toy

DRIVER = os.getpid()

class Net(toy.Net):
    def forward(self, x):
        if os.getpid() != DRIVER:
            raise KeyError("only in a trial")
        return super().forward(x)
"""


def test_int8_is_returned_when_every_other_trial_fails_and_their_tracebacks_are_logged(project):
    (project / "breaks.py").write_text(BREAKS_IN_TRIALS)
    output = call("search", "toy.yaml", "model.source=breaks.py:Net", "goal.minimize=size", "space.bits=[8,32]").output
    summary, rows = summary_of(project / "runs/toy"), rows_of(project / "runs/toy")
    assert output.index("trial 1 (plain int8)") < output.index("Ranking") < output.index("Starting Ray")
    assert (summary["status"], summary["best"]["trial"], summary["int8"]["trial"]) == ("met", 1, 1)
    assert summary["int8"].keys() == summary["best"].keys()
    assert {row["status"] for row in rows[1:]} == {"failed"} and len(rows) <= 8
    assert "Every trial but plain int8 failed" in summary["warnings"][-1]
    assert "line 10, in forward" in (project / "runs/toy/automc.log").read_text()


def test_applying_plain_int8_skips_all_that_only_pruning_needs(project, monkeypatch):
    monkeypatch.setenv("AUTOMC_CACHE", str(project / "cache"))
    output = call("apply", "toy.yaml", "--bits", "8", "train.epochs=0", "output=run").output
    assert ("Ranking" in output, "Ray" in output, (project / "cache").exists()) == (False, False, False)
    assert summary_of(project / "run")["best"]["size_bytes"] < summary_of(project / "run")["baseline"]["size_bytes"] / 3


def test_a_search_that_nothing_wins_does_not_claim_success(project):
    model, rows = nn.Sequential(nn.Linear(2, 2)), [(row, 0) for row in torch.randn(64, 2)]
    config = {"task": "regression", "data": {"label": "none"}, "goal": {"minimize": "size"}, "search": {"trials": 1}}
    result = automc.search(config, model=model, data={"train": rows, "validation": rows})
    assert (result.status, result.best.trial, result.int8.size_bytes > result.best.size_bytes) == ("unmet", 0, True)
    assert result.reason.startswith("Nothing was compressed")


def test_a_model_with_only_a_table_is_searched_into_int8(project):
    model, rows = nn.Sequential(nn.EmbeddingBag(500, 32)), [(row, 0) for row in torch.randint(500, (64, 5))]
    config = {"task": "regression", "data": {"label": "none"}, "goal": {"minimize": "size"}, "search": {"trials": 1}}
    result = automc.search(config, model=model, data={"train": rows, "validation": rows})
    assert (result.status, result.best.trial) == ("met", result.int8.trial)
    assert result.best.size_bytes < result.baseline.size_bytes / 3


def test_a_searched_image_size_is_chosen_beside_the_compression(project):
    sizes = "data.image.size={choices: [8, 6, 4]}"
    call("search", "toy.yaml", sizes, "goal={minimize: macs, max_drop: 60}", "search.trials=6", "train.epochs=0")
    run = project / "runs/toy"
    size = json.loads((run / "best/policy.json").read_text())["overrides"]["data.image.size"]
    assert size < 8 and len({row["data.image.size"] for row in rows_of(run)}) > 1
    assert json.loads((run / "best/manifest.json").read_text())["inputs"] == f"float32[1, 3, {size}, {size}]"
    assert automc.load(run / "best", model=toy.Net())(torch.zeros(1, 3, size, size)).shape == (1, 4)


class Signs(nn.Conv2d):
    """Divides zero by zero once small outputs are rounded."""

    def forward(self, x):
        outputs = super().forward(x)
        return (outputs / outputs.abs()).mean((2, 3))


def test_a_failure_of_plain_int8_is_one_failed_trial(project):
    torch.manual_seed(0)
    rows = [(row, 0) for row in torch.randn(64, 16, 8, 8)]
    config = {"task": "regression", "data": {"label": "none"}, "goal": {"minimize": "size"}, "search": {"trials": 1}}
    with pytest.raises(automc.AutomcError, match="Every trial failed"):
        automc.search(config | {"output": "run"}, model=Signs(16, 32, 3), data={"train": rows, "validation": rows})
    assert [row["status"] for row in rows_of(project / "run")] == ["failed"]
    assert summary_of(project / "run")["warnings"][-1].startswith("Plain int8 failed")


def test_plain_int8_is_no_candidate_where_scales_by_channel_are_ruled_out(project):
    call("search", "toy.yaml", "methods.granularity=tensor", "search.time=2s", "output=run", expect=3)
    assert summary_of(project / "run")["int8"] is None


ANSWERS_AN_UNLIKE_TEST_SET = """
import torch
import toy
from torch.utils.data import TensorDataset

def load():
    model = toy.Net().eval()
    model.load_state_dict(torch.load("toy.pt"))
    # Far beyond the calibrated ranges, so that int8 answers otherwise.
    images = 30 * toy.examples(201, 2)[0]
    return toy.load() | {"test": TensorDataset(images, model(images).argmax(1))}
"""


@pytest.mark.parametrize(("source", "warns"), [("unlike.py:load", True), ("toy.py:load", False)])
def test_a_model_that_meets_the_goal_only_on_validation_is_named_in_a_warning(project, source, warns):
    (project / "unlike.py").write_text(ANSWERS_AN_UNLIKE_TEST_SET)
    call("apply", "toy.yaml", "--bits", "8", "train.epochs=0", f"data.source={source}", "output=run")
    summary = summary_of(project / "run")
    assert summary["status"] == "met"
    assert any("on the test set, where goal.max_drop allows 3" in each for each in summary["warnings"]) == warns
