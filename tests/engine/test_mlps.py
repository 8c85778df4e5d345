"""MLPs of tables, which end at a small share of their size and train in seconds."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils.data import TensorDataset
from torchvision.ops import MLP

from automc.config import default_of, load_config
from automc.core import SPACE_VERSION, UserObjects
from automc.data import Split
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._space import find_space
from automc.engine.prepare._training_setup import optional_hyperparameters
from automc.engine.trial import _fine_tune
from automc.graph import analyse
from automc.store import RunFolder
from tests.engine.runs import trials_here

FEWEST_MACS = ["goal.minimize=macs", "goal.max_drop=2"]


def table(rows):
    torch.manual_seed(0)
    model, inputs = MLP(20, [256, 256, 4], dropout=0.3).eval(), torch.randn(rows + 200, 20)
    with torch.no_grad():
        model[-2].weight *= 30  # As sure of its answers as a trained model.
    labels = model(inputs).argmax(1)
    train, validation = TensorDataset(inputs[:rows], labels[:rows]), TensorDataset(inputs[rows:], labels[rows:])
    return UserObjects(model=model, data={"train": train, "validation": validation})


@pytest.mark.parametrize(
    ("version", "narrowest"), [(1, (8, 16, 32, 64, 96)), (SPACE_VERSION, (8, 12, 16, 24, 32, 48, 64, 96))]
)
def test_narrow_widths_lie_closer_together_but_not_in_a_run_of_an_earlier_release(version, narrowest):
    inputs = load_inputs(load_config({}, FEWEST_MACS), table(100))
    structure = analyse(inputs.original.model, inputs.original.inputs(2))
    for choice in find_space(inputs, structure, {}, ["macs"], version).widths:
        assert choice.options[: len(narrowest)] == narrowest


@pytest.mark.parametrize(("has_trials", "version"), [(True, 1), (False, SPACE_VERSION)])
def test_a_run_keeps_the_version_of_the_space_that_its_trials_had(tmp_path, has_trials, version):
    shutil.copytree(Path(__file__).parents[1] / "releases/0.4.0/run", tmp_path / "run")
    folder = RunFolder(tmp_path / "run")
    identity = folder.identity()
    if not has_trials:
        (tmp_path / "run/trials.jsonl").unlink()
    with folder.claim(identity):
        assert folder.space_version() == version
    assert json.loads((tmp_path / "run/automc.json").read_text()).get("space_version", 1) == version


@pytest.mark.parametrize(
    ("settings", "tuned"),
    [
        ([], {"train.batch_size": 64, "train.optimizer": "adamw"}),
        (["train.batch_size=64"], {"train.optimizer": "adamw"}),
        (["train.stop.steps=100"], {"train.optimizer": "adamw"}),
        (["train.accumulate=16", "train.optimizer=sgd"], {}),
    ],
)
def test_the_batch_and_the_optimizer_are_tuned_unless_the_config_binds_them(settings, tuned):
    workload, _ = trials_here(load_config({}, FEWEST_MACS + settings), table(100))
    assert {each.name: default_of(each) for each in optional_hyperparameters(workload)} == tuned


def test_a_mixed_row_has_its_own_columns_and_some_of_its_neighbours():
    values = torch.arange(400 * 50.0).view(400, 50)
    split, rows = Split(values.numpy(), torch.arange(400).numpy(), mixes_columns=True), torch.arange(400)
    mixed, targets = split.mixup(rows, torch.Generator().manual_seed(0))
    assert ((mixed == values) | (mixed == values.roll(1, 0))).all() and torch.equal(targets, rows)
    assert (mixed != values).float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(split.mixup(rows, torch.Generator().manual_seed(0), rows[1::3])[0], mixed[1::3])


def test_a_narrowed_mlp_is_distilled_without_dropout_and_on_mixed_rows_if_its_own_are_few(monkeypatch):
    used, train = [], _fine_tune.train

    def spy(model, split, task, teacher, recipe, *rest):
        used.append((split.mixes_columns, recipe.dropout))
        return train(model, split, task, teacher, recipe, *rest)

    monkeypatch.setattr(_fine_tune, "train", spy)
    for rows in (100, 2000):
        _, run = trials_here(load_config({}, FEWEST_MACS), table(rows))
        run(prune=0.9, epochs=1)
    assert used == [(True, False), (False, False)]


def test_mixed_rows_leave_less_divergence_than_a_few_plain_ones(monkeypatch):
    _, run = trials_here(load_config({}, FEWEST_MACS), table(100))
    mixed = run(prune=0.75, epochs=300).trial.divergence
    monkeypatch.setattr(_fine_tune, "replace", lambda value, mixes_columns=None, **rest: replace(value, **rest))
    assert mixed < 0.8 * run(prune=0.75, epochs=300).trial.divergence
