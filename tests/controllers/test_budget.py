from itertools import pairwise

import numpy as np
import pytest

from automc.controllers._budget import clip
from automc.controllers._coordinates import decode
from automc.core import Choice, Space
from tests.controllers.knapsack import Knapsack

BITS = tuple(Choice(str(layer), (8, 32), ordered=True) for layer in range(6))


@pytest.mark.parametrize("seed", range(10))
def test_clipping_only_lowers_and_only_what_is_over_budget(seed):
    space, rng = Knapsack(seed, layers=5).space, np.random.default_rng(seed)
    for _ in range(20):
        proposal = tuple(int(rng.integers(len(each.options))) for each in space.dimensions)
        clipped = clip(space, proposal, rng.random(10), rng)
        assert space.load(decode(space.dimensions, clipped)) <= 1
        assert np.less_equal(clipped, proposal).all()
        assert (clipped == proposal) == (space.load(decode(space.dimensions, proposal)) <= 1)


def test_the_least_worthwhile_goes_first():
    space = Space(BITS, decode(BITS, [0] * 6), lambda point: sum(point.values()) / 150)
    assert clip(space, (1,) * 6, np.array([5, 1, 4, 3, 2, 6]), np.random.default_rng(0)) == (1, 0, 1, 1, 0, 1)


def test_a_budget_that_no_single_change_nears_is_still_met():
    def load(point):
        return (sum(point.values()) + 30 * sum(a != b for a, b in pairwise(point.values()))) / 100

    space = Space(BITS, decode(BITS, [1] * 6), load)
    assert load(decode(BITS, clip(space, (1,) * 6, np.ones(6), np.random.default_rng(0)))) <= 1


def test_a_budget_out_of_reach_leaves_the_proposal_alone():
    space = Space(BITS, decode(BITS, [0] * 6), lambda point: sum(point.values()))
    assert clip(space, (1, 0) * 3, np.ones(6), np.random.default_rng(0)) == (1, 0) * 3
