import random

import pytest

from automc.config import SpaceConfig, TargetConfig
from automc.core import ExportSpec, InputError, Metrics, Policy, Scheme
from automc.graph import analyse, count_macs, count_params
from automc.policies import RANKINGS, Exporter, Pruner
from automc.runtimes import LatencyTimer, export_float, serialise
from automc.search_spaces import CostModel, LatencyModel, build_menu, measure_latencies, measure_sensitivities
from automc.tasks import TASKS
from tests import nets
from tests.nets import built, images


@pytest.fixture(scope="module")
def model():
    return built(lambda: nets.ResNet(32))


@pytest.fixture(scope="module")
def structure(model):
    return analyse(model, images(2))


def test_widths_for_latency_suit_the_kernels(structure):
    menu = build_menu(structure, SpaceConfig(), Scheme(), ["latency_ms"])
    assert {option % 8 for knob in menu.knobs if knob.group for option in knob.options} == {0}
    assert {knob.block for knob in menu.knobs if 0 in knob.options} == {"early.0", "late.1"}


def test_a_model_with_other_arguments_is_not_said_to_have_the_baselines_layers(structure):
    menu = build_menu(structure, None, Scheme(), [])
    assert menu.policy({}, {"train.lr": 0.1}).layers.keys() == structure.layers.keys()
    assert menu.policy({}, {"model.args.width": 8}) == Policy(overrides={"model.args.width": 8})


def test_int8_is_offered_only_where_it_can_help_or_is_asked_for(structure):
    def has_bits(space, cost):
        return any(knob.is_bits for knob in build_menu(structure, space, Scheme(), [cost]).knobs)

    assert has_bits(SpaceConfig(), "size_bytes")
    assert not has_bits(SpaceConfig(), "macs")
    assert has_bits(SpaceConfig(bits=[8]), "macs")


def test_an_excluded_layer_stays_whole_and_float_and_so_do_its_partners(structure):
    menu = build_menu(structure, SpaceConfig(exclude=["late.1"]), Scheme(), ["latency_ms"])
    policy = menu.policy({knob.name: knob.options[0] for knob in menu.knobs})
    assert policy.removed_blocks == ("early.0",)
    assert [(policy.layers[name].channels, policy.layers[name].bits) for name in ("late.1.a.0", "late.0.b.0")] == [
        (64, 32),
        (64, 8),
    ]
    with pytest.raises(InputError, match="'lat' matches no layer"):
        build_menu(structure, SpaceConfig(exclude=["lat"]), Scheme(), ["macs"])


@pytest.mark.parametrize(
    ("space", "cost", "bits", "sparse"),
    [
        (SpaceConfig(), "latency_ms", (8, 32), False),
        (SpaceConfig(), "size_bytes", (2, 3, 4, 5, 6, 8, 32), False),
        (SpaceConfig(bits=[8]), "size_bytes", (8,), True),
        (SpaceConfig(bits=[4, 8], sparsity=True), "latency_ms", (4, 8), True),
        (SpaceConfig(activation_bits=[4, 8]), "macs", (8,), False),
    ],
)
def test_the_default_space_holds_what_can_help_and_says_why_not_the_rest(structure, space, cost, bits, sparse):
    menu = build_menu(structure, space, Scheme(), [cost])
    assert {knob.options for knob in menu.knobs if knob.is_bits} == {bits}
    assert any(knob.kind == "density" for knob in menu.knobs) == sparse == ("sparsity" not in menu.left_out)


@pytest.mark.parametrize(
    ("space", "scheme"),
    [
        (SpaceConfig(bits=[8, 32], sparsity=False), Scheme()),
        (SpaceConfig(channels=False), Scheme("codebook")),
        (SpaceConfig(blocks=False, sparsity=True, activation_bits=[4, 8, 32]), Scheme(granularity=32)),
    ],
)
def test_predicted_costs_are_those_of_the_built_model(model, structure, space, scheme):
    menu, sample, draw = build_menu(structure, space, scheme, ["size_bytes"]), images(32), random.Random(0)
    size = len(serialise(export_float(model, sample[:1])))
    costs = CostModel(menu, Metrics(0, 1, count_macs(model, sample), count_params(model), size), None)
    pruner, rankings = Pruner(model, structure, sample, scheme), RANKINGS["magnitude"](model, structure, sample, None)
    for _ in range(3):
        point = menu.canonical({knob.name: draw.choice(knob.options) for knob in menu.knobs})
        policy, predicted = menu.policy(point), costs.metrics(point, 0)
        exporter = Exporter(pruner.apply(policy, rankings).model, policy, sample[:1], ExportSpec())
        assert (predicted.macs, predicted.params) == (count_macs(exporter.model, sample), count_params(exporter.model))
        assert predicted.size_bytes == pytest.approx(len(exporter.file(exporter.calibrate(sample))), abs=1500)
        assert menu.policy(menu.nearest(policy)) == policy


def test_the_latency_model_charges_for_conversions_and_not_for_removed_blocks(structure):
    menu = build_menu(structure, SpaceConfig(channels=False), Scheme(), ["latency_ms"])
    latency = LatencyModel(
        menu, measure_latencies(menu, LatencyTimer(TargetConfig()), lambda: False), float_ms=50.0, int8_ms=30.0
    )
    whole = menu.fullest(int8=True)
    assert (latency(menu.shape({})), latency(menu.shape(whole))) == pytest.approx((50, 30))
    assert latency(menu.shape(whole | {"late.1.kept": 0})) < 30
    bare = LatencyModel(menu, measure_latencies(menu, LatencyTimer(TargetConfig()), lambda: False), 0, 0)
    mixed = [whole | {name: 32 for name in list(whole)[start::2] if name.endswith("bits")} for start in (0, 1)]
    assert sum(bare(menu.shape(point)) for point in mixed) > bare(menu.shape({})) + bare(menu.shape(whole))


@pytest.mark.parametrize("out_of_time", [False, True])
def test_every_choice_gets_a_sensitivity_that_grows_with_the_cut(model, structure, out_of_time):
    space = SpaceConfig(bits=[2, 4, 8, 32], sparsity=True)
    menu, sample = build_menu(structure, space, Scheme(), ["latency_ms"]), images(64)
    pruner, rankings = (
        Pruner(model, structure, sample, Scheme()),
        RANKINGS["reconstruct"](model, structure, sample, None),
    )
    found = measure_sensitivities(
        menu, model, pruner, rankings, TASKS["classification"](), sample, None, lambda: out_of_time
    )
    assert found.complete != out_of_time
    for knob in menu.knobs:
        shares = [found.divergences[knob.name][option] for option in knob.options]
        assert shares[0] == max(shares) > shares[-1] == 0
