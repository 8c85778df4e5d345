from dataclasses import replace
from itertools import product
from math import log

import numpy as np
import pytest

from automc.core import Range, Trial
from automc.engine.planning import FineTunePlanner, Placement
from automc.engine.planning._rivals import other_rates
from automc.engine.planning._screen import Screen
from automc.engine.planning._training_model import TrainingModel
from automc.engine.planning._training_search import TrainingSearch
from automc.surrogates import DivergenceModel
from tests.planning.lifelike import FAMILIES, RATES, ClusterSimulation, LifelikeModel

HALF_THE_MACS = {"goal": {"maximize": "score", "limits": {"macs": "50%"}}}
FEWEST_MACS = {"goal": {"minimize": "macs", "max_drop": 2}}


def trials_of(search, fidelity):
    return [trial for trial in search.history.attempts if trial.fidelity == fidelity]


def test_the_screen_learns_which_sensitivity_is_wrong_and_swaps_to_the_brute_force_optimum():
    def model(*factors):
        return DivergenceModel(
            {n: {w: f * (4 - w) ** 2 for w in (1, 2, 3, 4)} for n, f in zip("abc", factors, strict=True)}
        )

    def load(point):
        return sum(point.values()) / 6

    truth, start = model(2.5, 1.0, 0.4), dict.fromkeys("abc", 2)
    points = [dict(zip("abc", widths, strict=True)) for widths in product((1, 2, 3, 4), repeat=3)]
    trials = [
        Trial(at, "completed", "repaired", None, each, divergence=truth(each)) for at, each in enumerate(points[:-1])
    ]
    trials.append(Trial(99, "completed", "repaired", None, {"of an earlier space": 8}, divergence=0.01))
    screen = Screen(model(1, 1, 1), dict.fromkeys("abc", (1, 2, 3, 4)), start, load, 0.0, 1.0)
    revisions = screen.revisions(start, trials, np.random.default_rng(0))
    assert revisions[0] == start and all(load(point) <= 1 for point in revisions)
    assert revisions[-1] == min((point for point in points if load(point) <= 1), key=truth)


def test_the_training_model_finds_the_bottom_of_a_bowl_despite_a_failure():
    losses = [({"train.lr": rate}, 0.15 * log(rate / 2e-3) ** 2) for rate in (1e-3, 3e-4, 4e-3, 1.5e-3, 6e-4)]
    model = TrainingModel([Range("train.lr", 1e-4, 1e-2, log=True)], [*losses, ({"train.lr": 1e-2}, np.inf)])
    rates = np.geomspace(1e-4, 1e-2, 50)
    assert 1.2e-3 < rates[model([{"train.lr": rate} for rate in rates])[0].argmin()] < 3e-3


@pytest.fixture(scope="module")
def tuned():
    """A search of a model whose fine-tunes are cheap, and whose default rate is a fifth of the best."""
    model = LifelikeModel(FAMILIES["mlp"], 0)
    model.best_training["train.lr"] = 5e-3
    return ClusterSimulation(model, FEWEST_MACS).search()


def test_cheap_fine_tunes_share_one_policy_and_find_a_rate_beyond_the_usual_ones(tuned):
    short = trials_of(tuned, "short")
    assert len(short) >= 8 and len({repr(trial.policy.layers) for trial in short}) == 1
    assert {"methods.temperature", "methods.feature_weight"} < short[0].policy.overrides.keys()
    assert max(trial.point["train.lr"] for trial in short) > RATES.high
    assert tuned.history.best.point["train.lr"] > 2e-3


def test_a_resumed_run_tunes_what_it_began_with(tuned):
    def dimensions(search):
        return TrainingSearch(search.model.profile(), search.budget, Placement(2, 1), (RATES,)).dimensions

    assert len(dimensions(tuned.resumed())) == 3
    earlier = ClusterSimulation(tuned.model, FEWEST_MACS).start(with_int8=False)
    first = trials_of(tuned, "short")[0]
    earlier.history.add([replace(first, point={k: v for k, v in first.point.items() if "methods." not in k})])
    assert dimensions(earlier) == (RATES,)


def test_defaults_that_failed_are_not_tried_again(tuned):
    search, first = ClusterSimulation(tuned.model, FEWEST_MACS).start(with_int8=False), trials_of(tuned, "short")[0]
    search.history.add([replace(first, status="failed", error="out of memory", metrics=None, divergence=None)])
    training = TrainingSearch(search.model.profile(), search.budget, Placement(2, 1), (RATES,))
    assert len({training.ask()["train.lr"] for _ in range(3)}) > 1


def test_what_the_config_sets_is_not_tuned():
    search = ClusterSimulation(LifelikeModel(FAMILIES["mlp"], 0), {"methods": {"temperature": 2}}).start(False)
    training = TrainingSearch(search.model.profile(), search.budget, Placement(2, 1), (RATES,))
    assert [each.name for each in training.dimensions] == ["train.lr", "methods.feature_weight"]


def test_a_models_optional_hyperparameters_are_tuned_from_their_defaults():
    search = ClusterSimulation(LifelikeModel(FAMILIES["mlp"], 0), FEWEST_MACS).start(False)
    batch = Range("train.batch_size", 8, 512, log=True, integer=True)
    profile = replace(search.model.profile(), optional_hyperparameters=(batch,))
    assert TrainingSearch(profile, search.budget, Placement(2, 1), (RATES,)).ask()[batch.name] == 64


def test_where_training_saturates_there_are_more_rounds(tuned):
    assert len(trials_of(tuned, "long")) > 3 and tuned.clock.spent() <= 600


def test_exploring_stops_when_it_stops_paying_and_dear_fine_tunes_are_not_tuned():
    search = ClusterSimulation(LifelikeModel(FAMILIES["cnn"], 0), HALF_THE_MACS | {"search": {"time": "30m"}}).search()
    assert len(trials_of(search, "short")) == 1
    assert search.clock.phases()["search"] < 0.1 * 1800


@pytest.mark.parametrize("failure_rate", [0, 0.3])
def test_rivals_train_beside_each_round_and_end_with_it(failure_rate):
    model = LifelikeModel(FAMILIES["cnn"], 1)
    search, placement = ClusterSimulation(model, FEWEST_MACS, failure_rate=failure_rate).start(False), Placement(6, 8)
    search.run(FineTunePlanner(model.profile(), search.budget, placement, {"train.lr": 1e-3}), placement)
    own, *rivals = search.requests[:6]
    assert sum(not request.rival for request in search.requests) == 3
    assert all(rival.rival for rival in rivals) and len({repr(rival.point) for rival in (own, *rivals)}) == 6
    assert {rival.point["train.lr"] for rival in rivals if rival.policy.layers == own.policy.layers} >= {1.6e-3}
    assert search.history.best.met and search.history.best.examples and search.clock.spent() < 300


@pytest.mark.parametrize(("own", "wanted"), [(8.0, [10.0, 5.0]), (16.0, [25.6, 10.0])])
def test_rivals_keep_to_the_range_of_rates_unless_tuning_has_left_it(own, wanted):
    others = other_rates({"train.lr": own}, Range("train.lr", 1.0, 10.0), 2)
    assert [each["train.lr"] for each in others] == pytest.approx(wanted)
