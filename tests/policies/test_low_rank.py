import random
from copy import deepcopy
from math import prod

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.config import load_config
from automc.core import KernelTime, Metrics, Scheme
from automc.graph import analyse, count_macs, count_params
from automc.policies import RANKINGS, Pruner, merge_factors
from automc.policies._factors import Factoriser
from automc.policies.methods import MethodContext, build_space
from automc.surrogates import CostModel, LatencyModel, measure_latencies
from tests import nets
from tests.nets import built, images


def space_for(model, costs=("macs",), **allowed):
    config = load_config({"space": allowed})
    return build_space(
        MethodContext(config, config.space, Scheme(), costs, analyse(model, images(2)), set(), model, images(2))
    )


def factorised_layers(space):
    return [choice.layer for choice in space.factors]


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_factors_of_full_rank_and_their_merger_compute_the_convolution_of_any_geometry(seed):
    draw = random.Random(seed)
    kernel, stride, padding, dilation = ([draw.randint(low, low + 2) for _ in range(2)] for low in (2, 1, 0, 1))
    if seed % 4 == 0:
        kernel, stride, padding = (3, 5), 1, "same"
    model = built(lambda: nn.Sequential(nn.Conv2d(3, 5, kernel, stride, padding, dilation, bias=bool(seed % 2))))
    inputs, weight = torch.randn(2, 3, 15, 14), model[0].weight
    wanted = model(inputs)
    Factoriser(model, {"0": min(3 * kernel[0], 5 * kernel[1])}).finish()
    torch.testing.assert_close(model[0].weight, weight)
    torch.testing.assert_close(model(inputs), wanted)
    torch.testing.assert_close(merge_factors(model)(inputs), wanted)


@torch.no_grad()
def test_truncating_by_the_outputs_beats_truncating_the_weights():
    torch.manual_seed(0)
    inputs = F.avg_pool2d(torch.randn(32, 8, 10, 10), 3, 1) * torch.logspace(-1, 1, 8)[:, None, None]
    patches, model = F.unfold(inputs, 3).transpose(1, 2).flatten(0, 1), nn.Sequential(nn.Conv2d(8, 8, 3))
    wanted, by_outputs, by_weights = model(inputs), deepcopy(model), deepcopy(model)
    factoriser = Factoriser(by_outputs, {"0": 6})
    product = factoriser.truncate("0", model[0].weight, torch.ones(8), patches)
    factoriser.finish()
    Factoriser(by_weights, {"0": 6}).finish()
    torch.testing.assert_close(by_outputs[0].weight, product)
    assert (by_outputs(inputs) - wanted).norm() < 0.5 * (by_weights(inputs) - wanted).norm()


@pytest.mark.parametrize("kind", [nets.ResNet, nets.PaddedShortcut, nets.ConcatDepthwise, nets.Siamese])
def test_any_point_costs_what_was_predicted_and_is_found_again_from_its_policy(kind):
    model, draw, sample = built(kind), random.Random(0), images(64)
    space = space_for(model)
    assert factorised_layers(space)
    costs = CostModel(space, Metrics(0, 1, count_macs(model, sample), count_params(model), 1), None)
    rankings = RANKINGS["magnitude"](model, space.structure, sample, None)
    pruner = Pruner(model, space.structure, sample, Scheme())
    for _ in range(5):
        point = {choice.name: draw.choice(choice.options) for choice in space.choices}
        policy = space.policy(point)
        pruned = pruner.apply(policy, rankings)
        assert count_macs(pruned.model, sample) == pytest.approx(costs(point, "macs"), rel=0.01)
        assert count_params(pruned.model) == pytest.approx(costs(point, "params"), rel=0.01)
        torch.testing.assert_close(pruned.model(sample), pruned.outputs[0], atol=1e-3, rtol=1e-3)
        assert space.policy(space.nearest(policy)) == policy


def test_factors_are_offered_only_for_plain_convolutions_and_goals_that_they_help():
    class Scaled(nn.Conv2d):
        def forward(self, x):
            return 2 * super().forward(x)

    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=2), Scaled(8, 8, 3, 1, 1)]
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect")).eval()
    assert factorised_layers(space_for(model)) == ["0"]
    assert not factorised_layers(space_for(model, low_rank=False))
    assert not factorised_layers(space_for(model, ["latency_ms"]))
    for space in (space_for(model, ["size_bytes"]), space_for(model, bits=[4, 32]), space_for(model, sparsity=True)):
        assert (factorised_layers(space), "low-rank factors" in space.left_out) == ([], True)


def test_the_latency_model_charges_for_both_factors_and_rules_out_those_that_are_no_faster():
    def times(kernels):
        """A call costs as much as three tenths of the wide layer's work."""
        return [KernelTime(0.3 + each.inputs * each.outputs * prod(each.kernel) / 9 / 96**2, 0, 0) for each in kernels]

    model = nn.Sequential(nn.Conv2d(3, 96, 1), nn.Conv2d(96, 96, 3, padding=1)).eval()
    space = space_for(model, ["latency_ms"], channels=False)
    latency = LatencyModel(space, measure_latencies(space, times, lambda: False), 0, 0)
    costs = CostModel(space, Metrics(0, 1, 1, 1, 1), latency)
    assert costs({}, "latency_ms") - costs({"1.factors": 30}, "latency_ms") == pytest.approx(1 - 0.3 - 40 / 144)
    assert ("1.factors", 80) in costs.useless_widths()
    assert ("1.factors", 30) not in costs.useless_widths()
