import random

import pytest

from automc.config import SpaceConfig
from automc.core import Metrics, Scheme
from automc.graph import analyse
from automc.search_spaces import CostModel, build_menu
from tests import nets
from tests.nets import built, images


@pytest.fixture(scope="module")
def menu():
    return build_menu(analyse(built(lambda: nets.ResNet(32)), images(2)), SpaceConfig(), Scheme(), ["latency_ms"])


def table(shape):
    return 1 + sum(inputs * outputs for inputs, outputs in shape.widths.values()) / 4000


def drawn(menu, draw, count):
    """Half of them are all in float."""
    return [
        {knob.name: knob.options[-1] if knob.is_bits and at % 2 else draw.choice(knob.options) for knob in menu.knobs}
        for at in range(count)
    ]


def mean_error(costs, true, points):
    return sum(abs(costs(point, "latency_ms") / true(point) - 1) for point in points) / len(points)


@pytest.mark.parametrize("seed", range(3))
def test_timed_files_correct_the_table_despite_busy_moments(menu, seed):
    draw, believed = random.Random(seed), CostModel(menu, Metrics(90, 1, 1, 1, 1), table)
    first = next(knob for knob in menu.knobs if knob.group)

    def true(point):
        shape = menu.shape(point)
        mixing = 0.8 * min(len(shape.int8), len(shape.widths) - len(shape.int8)) / len(shape.widths)
        saving = table(menu.shape({})) - table(menu.shape({first.name: point[first.name]}))
        return table(shape) * (1 + mixing) + 0.5 * saving

    timed = [(point, true(point) * (3 if at % 10 == 9 else 1)) for at, point in enumerate(drawn(menu, draw, 40))]
    unseen = drawn(menu, draw, 40)
    assert mean_error(believed.fitted(timed), true, unseen) < 0.06
    assert mean_error(believed, true, unseen) > 0.15


def test_a_table_that_is_right_stays_right(menu):
    draw, costs = random.Random(0), CostModel(menu, Metrics(90, 1, 1, 1, 1), table)
    timed = [(point, costs(point, "latency_ms") * draw.gauss(1, 0.03)) for point in drawn(menu, draw, 30)]
    assert mean_error(costs.fitted(timed), lambda point: costs(point, "latency_ms"), drawn(menu, draw, 40)) < 0.025
