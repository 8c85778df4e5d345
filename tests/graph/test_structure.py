import copy
import runpy

import numpy as np
import pytest
import torch

from automc.graph import analyse, count_macs, count_params, operate
from tests import nets
from tests.nets import NETS, built, images


def structure_of(kind):
    return analyse(built(kind), images(2))


def assert_pruning_equals_masking(model, inputs, seed):
    """A channel that is gone must do what a channel that nothing reads does."""
    structure, random = analyse(model, inputs[:2]), np.random.default_rng(seed)
    removed = {
        name: random.permutation(group.width)[: random.integers(1, group.width)]
        for name, group in structure.groups.items()
    }
    masked = copy.deepcopy(model)
    with torch.no_grad():
        for name, channels in removed.items():
            for layer, columns in structure.groups[name].readers.items():
                if structure.layers[layer].groups == 1:
                    masked.get_submodule(layer).weight[:, columns[channels].ravel()] = 0
        pruned = operate(model, structure.surgery(removed, ()))
        torch.testing.assert_close(pruned(inputs), masked(inputs), atol=1e-4, rtol=1e-4)
    widths = structure.widths({name: structure.groups[name].width - len(gone) for name, gone in removed.items()})
    assert all(len(pruned.get_submodule(name).weight) == outputs for name, (_, outputs) in widths.items())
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
    [(nets.HardCoded, "second.0", "narrowed"), (nets.Chunked, "stem.0", "chunk"), (nets.ResNet, "head", "output")],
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
        smaller = operate(model, structure.surgery({}, (name,)))
        with torch.no_grad():
            for parameter in model.get_submodule(last).parameters():
                parameter.zero_()
            torch.testing.assert_close(smaller(images(4)), model(images(4)))
        assert not any(key.startswith(last) for key in smaller.state_dict())


def test_features_end_each_stage_and_outlive_its_blocks():
    assert structure_of(nets.ResNet).features == {"early": "stem.0", "late": "late.0.b.0"}


def test_two_surgeries_compose():
    model = built(nets.ResNet)
    first = analyse(model, images(2)).surgery({"stem.0": np.array([1, 5])}, ("late.1",))
    once = operate(model, first)
    second = analyse(once, images(2)).surgery({"stem.0": np.array([0, 4]), "late.0.b.0": np.array([7])}, ("early.0",))
    torch.testing.assert_close(operate(model, first.then(second)).state_dict(), operate(once, second).state_dict())


def test_awkward_models_are_never_pruned_wrongly(shared):
    for name, kind in runpy.run_path(shared / "models/awkward.py")["MODELS"].items():
        # A layer norm's statistics change with its width, so masking is no reference for those.
        if name not in ("fused_attention", "bare_parameter"):
            torch.manual_seed(0)
            assert_pruning_equals_masking(kind().eval(), torch.randn(3, 1, 28, 28), seed=0)


def test_a_stream_can_still_be_narrowed_after_its_branch_is_removed():
    model = built(nets.InlineBranch)
    assert "stem.0" in analyse(operate(model, analyse(model, images(2)).surgery({}, ("up",))), images(2)).groups
