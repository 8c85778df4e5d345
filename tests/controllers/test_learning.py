import math
from functools import cache

import numpy as np
import pytest

from automc.controllers import make_controller
from automc.core import Choice, Range, Space, Verdict
from tests.controllers.knapsack import Knapsack


@cache
def gap_closed(name):
    problems = map(Knapsack, range(3))
    return np.mean([each.gap_closed(make_controller(name, each.space, seed)) for seed, each in enumerate(problems)])


@pytest.mark.parametrize("name", ["tpe", "ddpg", "cmaes"])
def test_sixty_trials_improve_on_the_solver_far_more_than_random_ones(name):
    assert gap_closed(name) > gap_closed("random") + 0.3


@pytest.mark.parametrize("name", ["tpe", "ddpg", "cmaes", "nsga2"])
def test_a_constraint_holds_the_search_back_from_higher_rewards(name):
    controller = make_controller(
        name, Space((Range("x", 0, 1), Range("y", 0, 1)), {"x": 0.5, "y": 0.5}, lambda _: 0), 0
    )
    tried = []
    for _ in range(40):
        point = controller.ask()
        controller.tell(point, Verdict(100 * point["x"], {"limit": point["x"] / 0.3 - 1}))
        tried.append(point["x"])
    assert np.median(tried[20:]) < 0.45
    assert max(x for x in tried if x <= 0.3) > 0.24


@pytest.mark.parametrize("name", ["tpe", "ddpg", "cmaes"])
def test_hyperparameters_far_from_the_start_are_found(name):
    dimensions = (Range("lr", 1e-5, 1, log=True), Choice("optimizer", ("sgd", "adam", "lion")))
    controller = make_controller(name, Space(dimensions, {"lr": 3e-3, "optimizer": "sgd"}, lambda _: 0), 0)
    rewards = []
    for _ in range(40):
        point = controller.ask()
        rewards.append((point["optimizer"] == "lion") - (math.log10(point["lr"]) + 4) ** 2)
        controller.tell(point, Verdict(rewards[-1], {}))
    assert max(rewards) > 0.9
