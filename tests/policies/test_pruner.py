import copy

import pytest
import torch
from torch import nn

from automc.core import LayerPolicy, Policy, Scheme
from automc.graph import analyse, apply_plan
from automc.policies import RANKINGS, Pruner
from tests import nets
from tests.nets import NETS, built, images


def prune(model, policy, sample, method="reconstruct"):
    structure = analyse(model, sample[:2])
    rankings = RANKINGS[method](model, structure, sample, lambda outputs: outputs[0].square().mean())
    return Pruner(model, structure, sample, Scheme()).apply(policy, rankings)


def halved(model):
    groups = analyse(model, images(2)).groups
    return Policy(layers={name: LayerPolicy(group.width // 2 * group.unit) for name, group in groups.items()})


@torch.no_grad()
def error(model, original, inputs):
    return (model(inputs) - original(inputs)).square().mean() / original(inputs).var()


@pytest.mark.parametrize("method", ["magnitude", "reconstruct"])
@pytest.mark.parametrize("kind", NETS)
def test_repair_beats_cutting_alone_on_new_inputs(kind, method):
    model = built(kind)
    before = copy.deepcopy(model.state_dict())
    pruned = prune(model, halved(model), images(1024), method)
    assert error(pruned.model, model, images(256, 9)) < error(apply_plan(model, pruned.plan), model, images(256, 9))
    torch.testing.assert_close(model.state_dict(), before)
    torch.testing.assert_close(pruned.outputs[0], pruned.model(images(1024)), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"padding": 1}, {"stride": 2}, {"padding": "same", "dilation": 2}, {"padding": (0, 2), "stride": (2, 1)}],
)
def test_copies_of_channels_are_removed_at_no_cost(settings):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 4, 3, **settings), nn.Flatten()).eval()
    with torch.no_grad():
        # The copies are the largest filters, so magnitude would keep the wrong ones.
        model[0].weight[6:], model[0].bias[6:] = 3 * model[0].weight[:2], 3 * model[0].bias[:2]
    policy = Policy(layers={"0": LayerPolicy(6)})
    assert error(prune(model, policy, images(256)).model, model, images(64, 9)) < 1e-3
    assert error(prune(model, policy, images(256), "magnitude").model, model, images(64, 9)) > 1e-2


def test_a_later_branch_makes_up_for_a_removed_block():
    model = built(nets.ResNet)
    pruned = prune(model, Policy(removed_blocks=("early.0",)), images(512))
    assert error(pruned.model, model, images(256, 9)) < 0.7 * error(
        apply_plan(model, pruned.plan), model, images(256, 9)
    )


def test_training_starts_from_the_repaired_function():
    model = built(nets.ResNet)
    repaired = prune(model, halved(model), images(512)).model
    assert error(copy.deepcopy(repaired).train(), repaired, images(512)) < 0.02


def test_imitating_int8_changes_the_outputs_a_little_and_the_model_not_at_all():
    model = built(nets.ResNet)
    exact = model(images(8))
    pruner = Pruner(model, analyse(model, images(2)), images(8), Scheme())
    assert 0 < (pruner.probe_int8("late.1.a.0", images(8))[0] - exact).abs().max() < 0.02
    assert torch.equal(model(images(8)), exact)
