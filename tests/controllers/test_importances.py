import math
import random

import pytest

from automc.controllers import importances
from automc.core import Choice, Range

DIMENSIONS = (Range("decay", 0, 1), Range("lr", 1e-5, 1, log=True), Choice("hidden", ((64,), (64, 64))))


def points(count):
    rng = random.Random(0)
    return [
        {"decay": rng.random(), "lr": 10 ** rng.uniform(-5, 0), "hidden": [64] * rng.randint(1, 2), "other": 8}
        for _ in range(count)
    ]


@pytest.mark.parametrize(
    ("name", "reward"),
    [("lr", lambda point: -abs(math.log10(point["lr"]) + 3)), ("hidden", lambda point: len(point["hidden"]))],
)
def test_the_dimension_that_decides_the_reward_leads(name, reward):
    rng = random.Random(1)
    shares = importances(DIMENSIONS, [(point, reward(point) + rng.gauss(0, 0.01)) for point in points(60)])
    assert next(iter(shares)) == name
    assert shares[name] > 0.5
    assert sum(shares.values()) == pytest.approx(1)


def test_too_little_to_say_gives_nothing():
    assert importances(DIMENSIONS, [(point, point["lr"]) for point in points(5)]) == {}
    assert importances(DIMENSIONS, [(point, 1.0) for point in points(30)]) == {}
    assert importances((), [(point, point["lr"]) for point in points(30)]) == {}
