import random

import pytest

from automc.config import SpaceConfig
from automc.core import Metrics
from automc.graph import analyse
from automc.surrogates import CostModel
from tests import nets
from tests.nets import built, images
from tests.search_spaces.spaces import space_of


@pytest.fixture(scope="module")
def space():
    return space_of(analyse(built(lambda: nets.ResNet(32)), images(2)), SpaceConfig(), ["latency_ms"])


def table(architecture):
    return 1 + sum(inputs * outputs for inputs, outputs in architecture.widths.values()) / 4000


def drawn(space, draw, count):
    """Half of them are all in float."""
    return [
        {
            choice.name: choice.options[-1] if choice.kind == "bits" and at % 2 else draw.choice(choice.options)
            for choice in space.choices
        }
        for at in range(count)
    ]


def mean_error(costs, true, points):
    return sum(abs(costs(point, "latency_ms") / true(point) - 1) for point in points) / len(points)


@pytest.mark.parametrize("seed", range(3))
def test_timed_files_correct_the_table_despite_busy_moments(space, seed):
    draw, believed = random.Random(seed), CostModel(space, Metrics(90, 1, 1, 1, 1), table)
    first = next(choice for choice in space.widths if choice.group)

    def true(point):
        architecture = space.architecture(point)
        mixing = (
            0.8
            * min(len(architecture.int8), len(architecture.widths) - len(architecture.int8))
            / len(architecture.widths)
        )
        saving = table(space.architecture({})) - table(space.architecture({first.name: point[first.name]}))
        return table(architecture) * (1 + mixing) + 0.5 * saving

    timed = [(point, true(point) * (3 if at % 10 == 9 else 1)) for at, point in enumerate(drawn(space, draw, 40))]
    unseen = drawn(space, draw, 40)
    assert mean_error(believed.fitted(timed), true, unseen) < 0.06
    assert mean_error(believed, true, unseen) > 0.15


def test_a_table_that_is_right_stays_right(space):
    draw, costs = random.Random(0), CostModel(space, Metrics(90, 1, 1, 1, 1), table)
    timed = [(point, costs(point, "latency_ms") * draw.gauss(1, 0.03)) for point in drawn(space, draw, 30)]
    assert mean_error(costs.fitted(timed), lambda point: costs(point, "latency_ms"), drawn(space, draw, 40)) < 0.025
