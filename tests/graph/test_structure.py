import copy
import runpy

import numpy as np
import pytest
import timm
import torch

from automc.graph import analyse, apply_plan, count_macs, count_params
from tests import nets
from tests.nets import NETS, built, images


def structure_of(kind):
    return analyse(built(kind), images(2))


def assert_pruning_equals_masking(model, inputs, seed):
    """A channel that is gone must do what a channel that nothing reads does."""
    structure, random = analyse(model, inputs[:2]), np.random.default_rng(seed)
    removed = {
        name: random.permutation(group.width)[: random.integers(0, group.width - group.narrowest) + 1]
        for name, group in structure.groups.items()
        # A layer norm's statistics change with its width, so masking is no reference there.
        if not group.normalised
    }
    masked = copy.deepcopy(model)
    with torch.no_grad():
        for name, channels in removed.items():
            for (key, axis), columns in structure.groups[name].tensors.items():
                owner = masked.get_submodule(key.rpartition(".")[0])
                reads = 0 if isinstance(owner, torch.nn.ConvTranspose2d) else 1
                if axis == reads and "weight" in key and masked.state_dict()[key].ndim > 1:
                    masked.get_parameter(key).index_fill_(axis, torch.from_numpy(columns[channels].ravel()), 0)
        pruned = apply_plan(model, structure.plan(removed, ()))
        torch.testing.assert_close(pruned(inputs), masked(inputs), atol=1e-4, rtol=1e-4)
    widths = structure.widths({name: structure.groups[name].width - len(gone) for name, gone in removed.items()})
    for name, (_, outputs) in widths.items():
        assert pruned.get_submodule(name).weight.shape[int(structure.layers[name].transposed)] == outputs
    return structure, pruned, widths


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", NETS)
def test_pruning_equals_masking_and_saves_the_predicted_macs(kind, seed):
    model = built(kind)
    before = copy.deepcopy(model.state_dict())
    structure, pruned, widths = assert_pruning_equals_masking(model, images(4), seed)
    assert count_params(pruned) < count_params(model)
    assert count_macs(pruned, images(3)) == sum(structure.layers[name].macs(*each) for name, each in widths.items())
    torch.testing.assert_close(model.state_dict(), before)


@pytest.mark.parametrize(
    ("kind", "layer", "unit"),
    [
        (nets.Chunked, "stem.0", 2),
        (nets.Grouped, "stem.0", 2),
        (nets.Grouped, "twos.0", 4),
        (nets.Shuffled, "left.0", 1),
        (nets.Shuffled, "mix.0", 1),
        (nets.Upsampled, "stem.0", 1),
        (nets.Recurrent, "embed", 1),
    ],
)
def test_channels_are_followed_through_parts_and_into_other_kinds_of_layer(kind, layer, unit):
    structure, *_ = assert_pruning_equals_masking(built(kind), images(4), seed=0)
    assert structure.groups[layer].unit == unit


def test_a_group_norm_loses_a_channel_from_each_of_its_groups():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 12, 1), torch.nn.GroupNorm(3, 12), torch.nn.Conv2d(12, 2, 1))
    plan = analyse(model, images(2)).plan({"0": np.array([1])}, ())
    assert plan.kept["1.weight"] == {0: (0, 2, 3, 4, 6, 7, 8, 10, 11)}
    assert apply_plan(model, plan)[1].num_channels == 9


def test_a_recurrent_layers_macs_are_counted():
    first, second = 4 * 8 * (16 + 8), 4 * 8 * (16 + 8)
    assert count_macs(built(nets.Recurrent), images(2)) == 8 * (24 * 16 + 2 * first + 2 * second) + 16 * 4


def test_a_residual_stream_is_one_group():
    groups = structure_of(nets.ResNet).groups
    assert set(groups["stem.0"].producers) == {"stem.0", "early.0.b.0"}
    assert set(groups["late.0.b.0"].producers) == {"late.0.b.0", "late.0.shortcut.0", "late.1.b.0"}
    assert set(groups["late.0.b.0"].readers) == {"late.1.a.0", "head"}
    assert len(groups) == 5


def test_channels_are_followed_through_padding():
    structure = structure_of(nets.PaddedShortcut)
    assert structure.groups["stem.0"].readers["head"].ravel().tolist() == list(range(4, 12))
    assert not structure.blocks


@pytest.mark.parametrize(
    ("kind", "layer", "reason"),
    [
        (nets.HardCoded, "second.0", "narrowed"),
        (nets.AuxiliaryHead, "stem.0", "narrowed"),
        (nets.SwappedAtSix, "stem.0", "divided differently"),
        (lambda: nets.Shuffled((-1, 2)), "left.0", "only two"),
        (nets.ResNet, "head", "output"),
    ],
)
def test_a_layer_that_stays_whole_has_a_reason(kind, layer, reason):
    structure = structure_of(kind)
    assert reason in structure.left_whole[layer]
    assert layer not in structure.groups


@pytest.mark.parametrize(
    ("kind", "last_layers"),
    [
        (nets.ResNet, {"early.0": "early.0.b.1", "late.1": "late.1.b.1"}),
        (nets.InlineBranch, {"up": "down.1"}),
        (nets.Tokens, {"mlp": "mlp.2"}),
    ],
)
def test_removing_a_block_equals_zeroing_its_branch(kind, last_layers):
    structure = structure_of(kind)
    assert structure.blocks.keys() == last_layers.keys()
    for name, last in last_layers.items():
        model = built(kind)
        smaller = apply_plan(model, structure.plan({}, (name,)))
        with torch.no_grad():
            for parameter in model.get_submodule(last).parameters():
                parameter.zero_()
            torch.testing.assert_close(smaller(images(4)), model(images(4)))
        assert not any(key.startswith(last) for key in smaller.state_dict())


def test_features_end_each_stage_and_outlive_its_blocks():
    structure = structure_of(nets.ResNet)
    plan = structure.plan({"late.0.b.0": np.arange(2, 32)}, structure.blocks)
    found = {name: (feature.axis, feature.kept(plan)) for name, feature in structure.features.items()}
    assert found == {"early": (1, None), "late": (1, (0, 1))}


def test_two_plans_compose():
    model = built(nets.ResNet)
    first = analyse(model, images(2)).plan({"stem.0": np.array([1, 5])}, ("late.1",))
    once = apply_plan(model, first)
    second = analyse(once, images(2)).plan({"stem.0": np.array([0, 4]), "late.0.b.0": np.array([7])}, ("early.0",))
    torch.testing.assert_close(
        apply_plan(model, first.then(second)).state_dict(), apply_plan(once, second).state_dict()
    )


def test_awkward_models_are_never_pruned_wrongly(shared):
    for name, kind in runpy.run_path(shared / "models/awkward.py")["MODELS"].items():
        # A group norm's statistics change with its width, so masking is no reference there.
        if name != "groupnorm_prelu":
            torch.manual_seed(0)
            assert_pruning_equals_masking(kind().eval(), torch.randn(3, 1, 28, 28), seed=0)


def test_a_stream_can_still_be_narrowed_after_its_branch_is_removed():
    model = built(nets.InlineBranch)
    assert "stem.0" in analyse(apply_plan(model, analyse(model, images(2)).plan({}, ("up",))), images(2)).groups


def test_heads_that_share_one_projection_and_are_counted_in_code_are_pruned():
    torch.manual_seed(0)
    model = timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=24, depth=1, num_heads=4).eval()
    structure = analyse(model, images(2))
    group = structure.groups["blocks.0.attn.qkv"]
    assert (group.width, group.unit) == (4, 18)
    smaller = apply_plan(model, structure.plan({group.name: np.array([1, 2])}, ()))
    with torch.no_grad():
        model.blocks[0].attn.proj.weight[:, 6:18] = 0
        torch.testing.assert_close(smaller(images(5)), model(images(5)))
    assert smaller.blocks[0].attn.num_heads == 2
