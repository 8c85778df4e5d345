import random
from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.config import load_config
from automc.core import Artifact, ExportSpec, LayerPolicy, Manifest, Metrics, ModelFile, Policy, Scheme
from automc.graph import analyse, count_macs, count_params
from automc.models import save_weights
from automc.policies import RANKINGS, Exporter, Pruner, convert, merge_factors, restore, vertical_factors
from automc.policies._factoriser import Factoriser
from automc.policies.methods import MethodContext, build_space
from automc.runtimes import Session, export_float, serialise
from automc.surrogates import CostModel
from automc.trainers._recompute import _blocks
from tests import nets
from tests.nets import built, images
from tests.runtimes.files import distance


def space_for(model, costs=("macs",), scheme=None, **allowed):
    config = load_config({"space": allowed})
    return build_space(
        MethodContext(
            config, config.space, scheme or Scheme(), costs, analyse(model, images(2)), set(), model, images(2)
        )
    )


def factoriser_of(model, rank):
    return Factoriser(model, {"0": rank}, lambda _name, weight, *_: weight, {})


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
    factoriser_of(model, min(3 * kernel[0], 5 * kernel[1])).finish()
    torch.testing.assert_close(model[0].weight, weight)
    torch.testing.assert_close(model(inputs), wanted)
    torch.testing.assert_close(merge_factors(model, ["0"])(inputs), wanted)


@torch.no_grad()
def test_truncating_by_the_outputs_beats_truncating_the_weights():
    torch.manual_seed(0)
    inputs = F.avg_pool2d(torch.randn(32, 8, 10, 10), 3, 1) * torch.logspace(-1, 1, 8)[:, None, None]
    patches, model = F.unfold(inputs, 3).transpose(1, 2).flatten(0, 1), nn.Sequential(nn.Conv2d(8, 8, 3))
    wanted, by_outputs, by_weights = model(inputs), deepcopy(model), deepcopy(model)
    factoriser = factoriser_of(by_outputs, 6)
    product = factoriser.truncate("0", model[0].weight, torch.ones(8), patches)
    factoriser.finish()
    factoriser_of(by_weights, 6).finish()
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
    model = nn.Sequential(*layers, nn.Conv2d(8, 8, 3, 1, 1, padding_mode="reflect"), nn.Conv2d(8, 8, 2, 2)).eval()
    assert factorised_layers(space_for(model)) == ["0"]
    assert not factorised_layers(space_for(model, low_rank=False))
    assert not factorised_layers(space_for(model, channels=False))
    assert factorised_layers(space_for(model, channels=False, low_rank=True)) == ["0"]
    assert not factorised_layers(space_for(model, ["size_bytes"]))
    for_speed = space_for(model, ["macs", "latency_ms"])
    assert (factorised_layers(for_speed), "low-rank factors" in for_speed.left_out) == ([], True)


def test_a_layer_under_two_names_stays_one_layer():
    shared = nn.Conv2d(3, 3, 3)
    model = nn.Sequential(shared, nn.ReLU(), shared)
    factoriser_of(model, 2).finish()
    merged = merge_factors(model, ["0"])
    assert (model[2] is model[0], merged[2] is merged[0], type(merged[2])) == (True, True, nn.Conv2d)
    assert count_params(model) == 2 * (9 + 9) + 3


def test_recomputing_takes_a_factorised_layers_unit_for_the_block():
    model = nn.Sequential(nets.unit(3, 8))
    factoriser_of(model[0], 4).finish()
    assert list(_blocks(model)) == [model[0]]


def wide_net():
    return nn.Sequential(nets.unit(3, 32), nn.ReLU(), nets.unit(32, 48), nn.ReLU(), nets.unit(48, 32, stride=2))


@pytest.mark.parametrize(
    ("allowed", "scheme"),
    [
        ({}, Scheme()),
        ({"sparsity": True, "bits": [4, 8]}, Scheme(granularity=32)),
        ({"sparsity": True, "activation_bits": [6, 32]}, Scheme("codebook", sparsity="2:4")),
    ],
)
@torch.no_grad()
def test_packed_factors_take_the_predicted_bytes_run_as_simulated_and_reload(allowed, scheme):
    model, draw, sample = built(wide_net), random.Random(0), images(64)
    space = space_for(model, ["size_bytes"], scheme, **allowed)
    costs = CostModel(space, Metrics(0, 1, 1, 1, len(serialise(export_float(model, sample[:1])))), None)
    pruner = Pruner(model, space.structure, sample, scheme)
    rankings = RANKINGS["magnitude"](model, space.structure, sample, None)
    for _ in range(3):
        point = {choice.name: draw.choice(choice.options) for choice in space.choices} | {"2.0.factors": 50}
        policy = space.policy(point)
        pruned = pruner.apply(policy, rankings)
        exporter = Exporter(pruned.model, policy, sample[:1], ExportSpec())
        file = exporter.file(exporter.calibrate(sample))
        assert len(file) == pytest.approx(costs(point, "size_bytes"), abs=1500)
        assert distance(Session(file).predict(sample)[0], pruned.model(sample)) < 0.1
        manifest = Manifest(scheme=scheme, surgery=pruned.plan)
        saved = Artifact(ModelFile(b""), ModelFile(save_weights(pruned.model)), policy, manifest)
        assert torch.equal(restore(model, saved)(sample), pruned.model(sample))


@torch.no_grad()
def test_a_later_round_keeps_the_rounded_factors_that_it_can():
    def policy(rank, inputs=32):
        return Policy(layers={"0.0": LayerPolicy(inputs), "2.0": LayerPolicy(48, 2, 8, rank=rank)})

    def cut(model, wanted, trained):
        structure = analyse(model, sample)
        rankings = RANKINGS["magnitude"](model, structure, sample, None)
        return convert(Pruner(model, structure, sample, Scheme()).apply(wanted, rankings, trained=trained).model)[0]

    sample = images(256)
    parent = cut(built(wide_net), policy(40), {})
    merged = merge_factors(parent, ["2.0"])
    for child in (policy(40), policy(36, inputs=30)):
        kept, anew = (cut(merged, child, each) for each in (vertical_factors(parent, ["2.0"]), {}))
        assert distance(kept(sample), parent(sample)) < distance(anew(sample), parent(sample))
