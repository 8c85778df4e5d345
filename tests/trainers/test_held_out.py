"""The check that undoes a harmful fine-tune, on a sample of the validation set."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import automc
from automc.data import Split
from automc.engine.trial._training_settings import held_out_errors
from automc.tasks import TASKS
from automc.tasks._custom import Custom
from automc.trainers import pseudovalues
from automc.trainers._held_out import is_clearly_worse

ROWS = 2000
SPLIT = Split(np.arange(ROWS), np.zeros(ROWS, np.int64))


def with_mistakes(share):
    """A confident classifier of row numbers, which is wrong in this share of them."""
    wrong = (torch.rand(ROWS) < share).long()
    return nn.Embedding.from_pretrained(8 * nn.functional.one_hot(wrong, 2).float())


def undone(before, after, affordable, by_divergence):
    original = [with_mistakes(0).weight] if by_divergence else None
    errors = held_out_errors(TASKS["classification"](), SPLIT, original, affordable, "cpu")
    return is_clearly_worse(errors(with_mistakes(after)), errors(with_mistakes(before)))


@pytest.mark.parametrize(("affordable", "by_divergence", "after"), [(100, True, 0.07), (256, False, 0.08)])
def test_chance_seldom_undoes_a_good_fine_tune_or_saves_a_ruinous_one(affordable, by_divergence, after):
    torch.manual_seed(0)
    # A bare comparison would undo about a fifth of the good ones.
    assert sum(undone(0.1, after, affordable, by_divergence) for _ in range(100)) <= 6
    assert sum(undone(0.1, 0.35, affordable, by_divergence) for _ in range(50)) >= 48


def test_on_the_whole_validation_set_any_harm_counts():
    torch.manual_seed(0)
    assert sum(undone(0.1, 0.1, ROWS, False) for _ in range(60)) > 20


def test_a_users_score_that_fails_without_some_fold_is_taken_on_the_whole_sample():
    class NeedsEveryRow(automc.Task):
        def score(self, outputs, targets):
            return 50.0 if len(targets) >= 256 else math.nan

    task, model = Custom(NeedsEveryRow(), 32), with_mistakes(0.1)
    task.setup(model, torch.arange(2))
    assert held_out_errors(task, SPLIT, None, 256, "cpu")(model) == [-50]


@pytest.mark.parametrize("seed", range(3))
def test_the_pseudovalues_of_a_mean_are_the_means_of_the_folds(seed):
    values = torch.randn(8 * (seed + 1), generator=torch.Generator().manual_seed(seed)).double()
    found = pseudovalues(lambda rows: float(values[rows].mean()), len(values))
    assert found == pytest.approx(values.view(-1, 8).mean(0).tolist())
