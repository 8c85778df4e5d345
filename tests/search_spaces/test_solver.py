import itertools
import random

import pytest

from automc.search_spaces import solve


def table(draw, choices, largest):
    return {f"k{at}": dict(enumerate(draw.uniform(0, largest) for _ in range(3))) for at in range(choices)}


def total(values, point):
    return sum(values[name][option] for name, option in point.items())


@pytest.mark.parametrize("seed", range(10))
def test_the_solver_finds_the_brute_force_optimum_at_every_budget(seed):
    draw = random.Random(seed)
    shares, prices = table(draw, 6, 1), table(draw, 6, 10)
    everything = [dict(zip(shares, options, strict=True)) for options in itertools.product(range(3), repeat=6)]
    front = solve(shares, lambda point: total(prices, point), [prices])
    for point in everything:
        # The knapsack rounds each price to a 2,000th of their range.
        affordable = [found for found in front if total(prices, found) <= total(prices, point) + 0.1]
        assert min(total(shares, found) for found in affordable) <= total(shares, point) + 1e-9
