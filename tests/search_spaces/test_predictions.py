import itertools
import random

import pytest

from automc.search_spaces import DivergenceModel, RecoveryModel, ScoreDropModel, solve


def table(draw, knobs, largest):
    return {f"k{at}": dict(enumerate(draw.uniform(0, largest) for _ in range(3))) for at in range(knobs)}


def total(values, point):
    return sum(values[name][option] for name, option in point.items())


@pytest.mark.parametrize("seed", range(10))
def test_the_solver_finds_the_brute_force_optimum_at_every_budget(seed):
    draw = random.Random(seed)
    shares, prices = table(draw, 6, 1), table(draw, 6, 10)
    everything = [dict(zip(shares, options, strict=True)) for options in itertools.product(range(3), repeat=6)]
    front = solve(shares, lambda point: total(prices, point), everything[:1])
    for point in everything:
        # The knapsack rounds each price to a 2,000th of their range.
        affordable = [found for found in front if total(prices, found) <= total(prices, point) + 0.1]
        assert min(total(shares, found) for found in affordable) <= total(shares, point) + 1e-9


def test_trials_correct_wrong_sensitivities():
    draw = random.Random(0)
    believed = table(draw, 8, 0.1)
    true = DivergenceModel(believed | {"k0": {option: 3 * share for option, share in believed["k0"].items()}}, 1.5, 1.2)
    points = [{name: draw.randrange(3) for name in believed} for _ in range(90)]
    fitted = DivergenceModel(believed).fitted([(point, true(point)) for point in points[:60]])
    assert max(abs(fitted(point) / true(point) - 1) for point in points[60:]) < 0.08
    assert max(abs(DivergenceModel(believed)(point) / true(point) - 1) for point in points[60:]) > 0.3


@pytest.mark.parametrize("scale", [0.6, 1.4])
def test_recovery_learns_how_much_training_wins_back(scale):
    def true(damage, examples):
        return scale * damage * (1 + examples / 2000) ** -0.28

    recovery = RecoveryModel.fit([(*each, true(*each)) for each in [(0.5, 3000), (0.4, 3000), (0.4, 30000)]])
    assert recovery(0.5, 90000) == pytest.approx(true(0.5, 90000), rel=0.12)
    assert recovery(0.5, 0) == 0.5


@pytest.mark.parametrize("true", [ScoreDropModel(5, 1.0), ScoreDropModel(25, 1.3)])
def test_the_toll_of_divergence_comes_from_the_trials(true):
    fitted = ScoreDropModel.fit([(each, true(each), 0.2) for each in (0.05, 0.1, 0.2, 0.4, 0.8)])
    assert fitted(0.15) == pytest.approx(true(0.15), rel=0.15)
