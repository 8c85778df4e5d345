import math

import pytest
import torch
import torch.nn.functional as F

from automc.tasks import TASKS

task = TASKS["classification"]()


def test_divergence_is_that_of_the_softened_distributions():
    ours, theirs = torch.tensor([[0.0, 0.0]]), torch.tensor([[2 * math.log(3), 0.0]])
    by_hand = 0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.5)
    assert task.divergence([ours], [theirs], temperature=2) == pytest.approx(4 * by_hand)


@pytest.mark.parametrize("seed", range(5))
def test_guessing_is_near_chance_and_knowing_half_is_not(seed):
    torch.manual_seed(seed)
    targets, guesses = torch.randint(10, (500,)), torch.randn(500, 10)
    assert task.near_chance([guesses], targets)
    guesses[:250] = F.one_hot(targets[:250], 10)
    assert not task.near_chance([guesses], targets)


def test_always_naming_the_commonest_class_is_chance_however_common_it_is():
    targets = torch.tensor([0] * 970 + [1] * 30)
    assert task.near_chance([F.one_hot(torch.zeros_like(targets), 2).float()], targets)
    assert not task.near_chance([F.one_hot(targets, 2).float()], targets)


def test_probabilities_count_as_their_logits():
    torch.manual_seed(0)
    ours, theirs, targets = torch.randn(8, 5), torch.randn(8, 5), torch.randint(5, (8,))
    assert task.divergence([ours.softmax(1)], [theirs.softmax(1)], 4) == pytest.approx(
        float(task.divergence([ours], [theirs], 4)), rel=1e-3
    )
    assert task.loss([ours.softmax(1)], targets) == pytest.approx(float(task.loss([ours], targets)), rel=1e-4)
