import random

import pytest

from automc.config import SpaceConfig, TargetConfig
from automc.core import ExportSpec, InputError, Metrics, Policy, Scheme
from automc.graph import analyse, count_macs, count_params
from automc.policies import RANKINGS, Exporter, Pruner
from automc.policies.methods import SensitivityMeter, infer_sensitivities, measure_probe, probes_of
from automc.runtimes import LatencyTimer, export_float, serialise
from automc.search_spaces import CompressionSpace
from automc.surrogates import CostModel, LatencyModel, measure_latencies
from automc.tasks import TASKS
from tests import nets
from tests.nets import built, images
from tests.search_spaces.spaces import space_of


@pytest.fixture(scope="module")
def model():
    return built(lambda: nets.ResNet(32))


@pytest.fixture(scope="module")
def structure(model):
    return analyse(model, images(2))


def test_widths_for_latency_suit_the_kernels(structure):
    space = space_of(structure, SpaceConfig(), ["latency_ms"])
    assert {option % 8 for choice in space.widths if choice.group for option in choice.options} == {0}
    assert {choice.block for choice in space.widths if 0 in choice.options} == {"early.0", "late.1"}


def test_a_model_with_other_arguments_is_not_said_to_have_the_baselines_layers(structure):
    space = CompressionSpace(structure, ())
    assert space.policy({}, {"train.lr": 0.1}).layers.keys() == structure.layers.keys()
    assert space.policy({}, {"model.args.width": 8}) == Policy(overrides={"model.args.width": 8})


def test_int8_is_offered_only_where_it_can_help_or_is_asked_for(structure):
    def has_bits(allowed, cost):
        return any(choice.kind == "bits" for choice in space_of(structure, allowed, [cost]).choices)

    assert has_bits(SpaceConfig(), "size_bytes")
    assert not has_bits(SpaceConfig(), "macs")
    assert has_bits(SpaceConfig(bits=[8]), "macs")


def test_an_excluded_layer_stays_whole_and_float_and_so_do_its_partners(structure):
    space = space_of(structure, SpaceConfig(exclude=["late.1"]), ["latency_ms"])
    policy = space.policy({choice.name: choice.options[0] for choice in space.choices})
    assert policy.removed_blocks == ("early.0",)
    assert [(policy.layers[name].channels, policy.layers[name].bits) for name in ("late.1.a.0", "late.0.b.0")] == [
        (64, 32),
        (64, 8),
    ]
    with pytest.raises(InputError, match="'lat' matches no layer"):
        space_of(structure, SpaceConfig(exclude=["lat"]), ["macs"])


@pytest.mark.parametrize(
    ("allowed", "cost", "bits", "sparse"),
    [
        (SpaceConfig(), "latency_ms", (8, 32), False),
        (SpaceConfig(), "size_bytes", (2, 3, 4, 5, 6, 8, 32), False),
        (SpaceConfig(bits=[8]), "size_bytes", (8,), True),
        (SpaceConfig(bits=[4, 8], sparsity=True), "latency_ms", (4, 8), True),
        (SpaceConfig(activation_bits=[4, 8]), "macs", (8,), False),
    ],
)
def test_the_default_space_holds_what_can_help_and_says_why_not_the_rest(structure, allowed, cost, bits, sparse):
    space = space_of(structure, allowed, [cost])
    assert {choice.options for choice in space.choices if choice.kind == "bits"} == {bits}
    assert any(choice.kind == "density" for choice in space.choices) == sparse == ("sparsity" not in space.left_out)


@pytest.mark.parametrize(
    ("allowed", "scheme"),
    [
        (SpaceConfig(bits=[8, 32], sparsity=False), Scheme()),
        (SpaceConfig(channels=False), Scheme("codebook")),
        (SpaceConfig(blocks=False, sparsity=True, activation_bits=[4, 8, 32]), Scheme(granularity=32)),
    ],
)
def test_predicted_costs_are_those_of_the_built_model(model, structure, allowed, scheme):
    space, sample, draw = space_of(structure, allowed, ["size_bytes"], scheme), images(32), random.Random(0)
    size = len(serialise(export_float(model, sample[:1])))
    costs = CostModel(space, Metrics(0, 1, count_macs(model, sample), count_params(model), size), None)
    pruner, rankings = Pruner(model, structure, sample, scheme), RANKINGS["magnitude"](model, structure, sample, None)
    for _ in range(3):
        point = space.canonical({choice.name: draw.choice(choice.options) for choice in space.choices})
        policy, predicted = space.policy(point), costs.metrics(point, 0)
        exporter = Exporter(pruner.apply(policy, rankings).model, policy, sample[:1], ExportSpec())
        assert (predicted.macs, predicted.params) == (count_macs(exporter.model, sample), count_params(exporter.model))
        assert predicted.size_bytes == pytest.approx(len(exporter.file(exporter.calibrate(sample))), abs=1500)
        assert space.policy(space.nearest(policy)) == policy


def test_the_latency_model_charges_for_conversions_and_not_for_removed_blocks(structure):
    space = space_of(structure, SpaceConfig(channels=False), ["latency_ms"])
    latency = LatencyModel(
        space,
        measure_latencies(space, LatencyTimer(TargetConfig()).kernels, lambda: False),
        float_ms=50.0,
        int8_ms=30.0,
    )
    whole = space.unpruned(int8=True)
    assert (latency(space.architecture({})), latency(space.architecture(whole))) == pytest.approx((50, 30))
    assert latency(space.architecture(whole | {"late.1.kept": 0})) < 30
    bare = LatencyModel(space, measure_latencies(space, LatencyTimer(TargetConfig()).kernels, lambda: False), 0, 0)
    mixed = [whole | {name: 32 for name in list(whole)[start::2] if name.endswith("bits")} for start in (0, 1)]
    assert sum(bare(space.architecture(point)) for point in mixed) > bare(space.architecture({})) + bare(
        space.architecture(whole)
    )


@pytest.mark.parametrize("out_of_time", [False, True])
def test_every_choice_gets_a_sensitivity_that_grows_with_the_cut(model, structure, out_of_time):
    allowed = SpaceConfig(bits=[2, 4, 8, 32], sparsity=True)
    space, sample = space_of(structure, allowed, ["latency_ms"]), images(64)
    rankings = RANKINGS["reconstruct"](model, structure, sample, None)
    meter = SensitivityMeter(space, model, TASKS["classification"](), rankings, sample)
    probes = [] if out_of_time else probes_of(space)
    found = infer_sensitivities(meter, {(each.choice.name, each.option): measure_probe(meter, each) for each in probes})
    assert found.complete != out_of_time
    for choice in space.choices:
        shares = [found.divergences[choice.name][option] for option in choice.options]
        assert shares[0] == max(shares) > shares[-1] == 0
