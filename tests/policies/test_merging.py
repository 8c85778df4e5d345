import itertools

import onnx
import pytest
import torch
import torchvision
from torch import nn

from automc.config import SpaceConfig
from automc.core import ApplyRequest, ExportSpec, InputError, LayerPolicy, Metrics, Policy, Scheme
from automc.engine.prepare._space import _as_it_was
from automc.graph import analyse, apply_plan, count_macs
from automc.models import load_weights, save_weights
from automc.policies import Exporter
from automc.runtimes import Session
from automc.search_spaces import MERGED, REMOVED, requested_policy
from automc.surrogates import CostModel
from tests import nets
from tests.nets import built, images
from tests.policies.test_pruner import error, prune
from tests.search_spaces.spaces import space_of

BOTH = ("early.0", "late.1")


@pytest.fixture(scope="module")
def model():
    return built(nets.ResNet)


@pytest.fixture(scope="module")
def structure(model):
    return analyse(model, images(2))


def mergeable(structure):
    return [name for name, block in structure.blocks.items() if block.merge]


def test_only_basic_blocks_that_read_a_relu_are_merged(structure):
    assert mergeable(structure) == list(BOTH)
    resnet = torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1]).eval()
    assert mergeable(analyse(resnet, images(2))) == ["layer1.0"]
    without_a_relu = nn.Sequential(nets.unit(3, 8), nets.Residual(8, 8)).eval()
    assert not mergeable(analyse(without_a_relu, images(2)))


def test_a_block_that_one_convolution_can_do_is_merged_at_no_cost():
    model = built(nets.ResNet)
    with torch.no_grad():
        # The first convolution only reorders its input, so the second's own weights are of no use.
        conv, norm = model.early[0].a
        conv.weight.zero_()[:, :, 1, 1] = torch.eye(16).roll(1, 0)
        norm.reset_parameters()
    merged = prune(model, Policy(merged_blocks=("early.0",)), images(256)).model
    removed = prune(model, Policy(removed_blocks=("early.0",)), images(256)).model
    assert error(merged, model, images(64, 9)) < 0.02 * error(removed, model, images(64, 9))


@pytest.mark.parametrize("stream", [16, 8])
def test_a_merged_model_costs_what_was_predicted_trains_and_runs_in_int8_throughout(model, structure, stream):
    space = space_of(structure, SpaceConfig(), ("latency_ms",))
    point = space.unpruned(int8=True) | {f"{name}.channels": MERGED for name in BOTH} | {"stem.0.channels": stream}
    policy = space.policy(point)
    assert policy.merged_blocks == BOTH and space.policy(space.nearest(policy)) == policy
    merged = prune(model, policy, images(256)).model
    costs = CostModel(space, Metrics(0, 1, count_macs(model, images(2)), 1, 1), None)
    assert costs(point, "macs") == count_macs(merged, images(2))
    merged(images(4)).sum().backward()
    assert merged.early[0].b[0].weight.grad.any()

    exporter = Exporter(merged, policy, images(1), ExportSpec())
    file = exporter.file(exporter.calibrate(images(64)))
    operators = [node.op_type for node in onnx.load_from_string(file).graph.node]
    assert operators.count("Conv") == 6 and "Relu" not in operators
    assert error(lambda inputs: Session(file).predict(inputs)[0], merged, images(64, 9)) < 0.05


def test_a_merged_model_is_cut_further_and_rebuilt_from_the_original(model):
    parent = prune(model, Policy(layers={"stem.0": LayerPolicy(12)}, merged_blocks=("late.1",)), images(128))
    narrower = {"stem.0": LayerPolicy(8), "late.0.b.0": LayerPolicy(16)}
    for policy in (
        Policy(layers=narrower, merged_blocks=BOTH),
        Policy(layers=narrower, merged_blocks=("early.0",), removed_blocks=("late.1",)),
    ):
        child = prune(parent.model, policy, images(128))
        convolutions = [layer for layer in child.model.modules() if isinstance(layer, nn.Conv2d)]
        assert len(convolutions) == 6 - len(policy.removed_blocks)
        rebuilt = apply_plan(model, parent.plan.then(child.plan))
        load_weights(rebuilt, save_weights(child.model))
        torch.testing.assert_close(rebuilt(images(4)), child.model(images(4)))


def test_a_fine_tune_never_goes_between_merged_and_narrowed(structure):
    choice = next(each for each in space_of(structure, SpaceConfig(), ("latency_ms",)).widths if each.block == "late.1")
    assert choice.options == (REMOVED, 8, MERGED, 16, 24, 32)
    pairs = [pair for pair in itertools.permutations(choice.options, 2) if MERGED in pair]
    assert [pair for pair in pairs if choice.can_follow(*pair)] == [(REMOVED, MERGED), (MERGED, 32)]


def test_merging_is_offered_for_latency_alone_and_not_to_a_run_that_began_without_it(structure):
    def names(structure, cost):
        return [choice.name for choice in space_of(structure, SpaceConfig(), (cost,)).widths]

    without, offered = names(structure, "macs"), names(structure, "latency_ms")
    assert set(offered) - set(without) == {"early.0.channels", "late.1.channels"}
    for had in (without, offered):
        assert names(_as_it_was(structure, had), "latency_ms") == had


def test_a_policy_may_only_merge_what_can_be(structure):
    def applied(**keys):
        return requested_policy(ApplyRequest(policy=Policy(**keys)), structure, (), SpaceConfig(), Scheme())

    policy = applied(merged_blocks=BOTH, removed_blocks=("late.1",))
    assert policy.merged_blocks == ("early.0",)
    assert structure.layers.keys() - policy.layers.keys() == {"early.0.a.0", "late.1.a.0", "late.1.b.0"}
    with pytest.raises(InputError, match="which is not a mergeable block"):
        applied(merged_blocks=("late.0",))
