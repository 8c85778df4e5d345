import random

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

from automc.surrogates import DivergenceModel, FineTune, RecoveryModel, ScoreDropModel, SearchPriors, priors
from automc.surrogates._gaussian import Gaussian


def table(draw, choices, largest):
    return {f"k{at}": dict(enumerate(draw.uniform(0, largest) for _ in range(3))) for at in range(choices)}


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
    def true(divergence, examples):
        return scale * divergence * (1 + examples / 2000) ** -0.28

    trained = [(FineTune(*each), true(*each)) for each in [(0.5, 3000), (0.4, 3000), (0.4, 30000)]]
    recovery = RecoveryModel.fit(trained, SearchPriors().recovery)
    assert recovery(FineTune(0.5, 90000)) == pytest.approx(true(0.5, 90000), rel=0.12)
    assert recovery(FineTune(0.5, 0)) == 0.5


@pytest.mark.parametrize("true", [ScoreDropModel(5, 1.0), ScoreDropModel(25, 1.3)])
def test_the_points_that_divergence_costs_come_from_the_trials(true):
    fitted = ScoreDropModel.fit([(each, true(each), 0.2) for each in (0.05, 0.1, 0.2, 0.4, 0.8)], SearchPriors().drop)
    assert fitted(0.15) == pytest.approx(true(0.15), rel=0.15)


@pytest.mark.parametrize("spread", [1, 3, 10])
def test_agreement_is_forecast_from_int8_and_one_ruined_model(spread):
    draw = np.random.default_rng(0)
    logits, noise = spread * draw.normal(size=(20_000, 4)), draw.normal(size=(20_000, 4))

    def trial(size):
        noisy = logits + size * spread * noise
        divergence = rel_entr(softmax(logits, 1), softmax(noisy, 1)).sum(1).mean()
        return divergence, 100 * (noisy.argmax(1) != logits.argmax(1)).mean(), 0.1

    fitted = ScoreDropModel.fit([trial(0.01), trial(0.5)], Gaussian.independent(priors.AGREEMENT_DROP.values()))
    divergence, drop, _ = trial(0.1)
    assert fitted(divergence) == pytest.approx(drop, rel=0.2)
