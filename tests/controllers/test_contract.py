"""What every controller must do."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch

from automc.controllers import make_controller
from automc.controllers._registry import CONTROLLERS
from automc.core import Choice, Range, Space, Verdict
from tests.controllers.knapsack import Knapsack

pytestmark = pytest.mark.filterwarnings("error")

BUILT_IN = [name for name in CONTROLLERS if name != "auto"]
ALL = [*BUILT_IN, pytest.param(f"{Path(__file__).with_name('climber.py')}:Climber", id="own")]

HYPERPARAMETERS = (
    Range("lr", 1e-4, 1e-1, log=True),
    Range("depth", 1, 9, log=True, integer=True),
    Range("fixed", 0.5, 0.5),
    Choice("hidden", ((64, 26), [256, 26], {"a": (1, 2)})),
    Choice("flag", (1, True, "auto", None)),
)
START = {"lr": 3e-3, "depth": 3, "fixed": 0.5, "hidden": (64, 26), "flag": True}


def spaces():
    problem = Knapsack(0, layers=3)
    return {
        "joint": Space((*problem.dimensions, *HYPERPARAMETERS), problem.space.start | START, problem.load),
        "hyperparameters": Space(HYPERPARAMETERS, START, lambda _: 0),
        "one": Space((Choice("bits", (8, 32), ordered=True),), {"bits": 32}, lambda _: 0),
        "none": Space((), {}, lambda _: 0),
    }


def stored(point):
    return json.loads(json.dumps(point))


def judge(point):
    rng = random.Random(json.dumps(point))
    return Verdict(rng.random(), {"drop": rng.uniform(-1, 0.5), "size": -0.5})


def run(controller, count):
    points = []
    for _ in range(count):
        points.append(stored(controller.ask()))
        controller.tell(points[-1], judge(points[-1]))
    return points


def assert_valid(space, point):
    assert point.keys() == {each.name for each in space.dimensions}
    for each in space.dimensions:
        value = point[each.name]
        if isinstance(each, Choice):
            assert json.dumps(value) in map(json.dumps, each.options)
        else:
            assert each.low <= value <= each.high
            assert type(value) is (int if each.integer else float)
    assert space.load(point) <= 1


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) for name in BUILT_IN for kind in ("hyperparameters", "one", "none")],
)
def test_small_spaces_give_valid_points(name, kind):
    space = spaces()[kind]
    for point in run(make_controller(name, space, 0), 5 if name == "gp" else 14):
        assert_valid(space, point)


@pytest.mark.parametrize("name", ALL)
def test_pending_and_failed_trials_are_told_in_any_order(name):
    space = spaces()["joint"]
    controller = make_controller(name, space, 0)
    for number in range(2 if name == "gp" else 5):
        points = [stored(controller.ask()) for _ in range(4 - number % 2 * 2)]
        for index, point in enumerate(reversed(points)):
            assert_valid(space, point)
            controller.tell(point, judge(point) if (index + number) % 3 else None)


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.parametrize("verdict", [None, Verdict(math.nan, {}), Verdict(1, {})], ids=["failed", "nan", "flat"])
def test_results_that_teach_nothing_lead_to_new_points(name, verdict):
    space = spaces()["joint"]
    controller, points = make_controller(name, space, 0), []
    for _ in range(5 if name == "gp" else 9):
        points.append(stored(controller.ask()))
        controller.tell(points[-1], verdict)
        assert_valid(space, points[-1])
    assert len(set(map(json.dumps, points))) == len(points)


@pytest.mark.parametrize("name", BUILT_IN)
def test_the_start_comes_first_and_pending_points_differ(name):
    space = Knapsack(0).space
    controller = make_controller(name, space, 0)
    points = [controller.ask() for _ in range(8)]
    assert points[0] == space.start
    assert len(set(map(json.dumps, points))) == 8
    assert max(map(space.load, points)) <= 1


@pytest.mark.parametrize("name", ALL)
def test_a_replayed_log_is_not_proposed_again(name):
    space = spaces()["joint"]
    log = run(make_controller(name, space, 0), 4 if name == "gp" else 13)
    resumed = make_controller(name, space, 0)
    for point in log:
        resumed.tell(point, judge(point))
    later = run(resumed, 1 if name == "gp" else 4)
    assert later != log[: len(later)]
    assert name not in BUILT_IN or not any(point in log for point in later)


@pytest.mark.parametrize("name", ALL)
def test_the_seed_alone_decides(name):
    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    space, before = spaces()["joint"], states()
    first, again, other = (run(make_controller(name, space, seed), 5 if name == "gp" else 9) for seed in (0, 0, 1))
    assert first == again != other
    assert states() == before
