import itertools
import random

import pytest

from automc.search_spaces import price_options, solve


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


@pytest.mark.parametrize("seed", range(5))
def test_a_greedy_path_lowers_the_front_where_a_layers_choices_multiply(seed):
    draw, layers, shares = random.Random(seed), range(12), {}
    for at in layers:
        for kind, options in (("width", (2, 4, 6, 8)), ("rank", (2, 3, 5, 8)), ("bits", (2, 3, 4, 8))):
            height = draw.lognormvariate(0, 1)
            shares[kind, at] = {option: height * (8 / option - 1) ** 2 for option in options}
    whole = dict.fromkeys(shares, 8)

    def cost(point):
        return sum(
            point["width", max(at - 1, 0)] * point["width", at] * point["rank", at] * point["bits", at] for at in layers
        )

    def least_sensitivities(front):
        budgets = (share / 100 * cost(whole) for share in range(2, 40, 2))
        return [min(total(shares, point) for point in front if cost(point) <= budget) for budget in budgets]

    prices = [price_options(shares, cost, whole)]
    alone, both = (least_sensitivities(solve(shares, cost, prices, start=start)) for start in (None, whole))
    ratios = [with_path / without for with_path, without in zip(both, alone, strict=True)]
    assert max(ratios) <= 1 and min(ratios) < 0.97
