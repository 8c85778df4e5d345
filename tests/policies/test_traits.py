"""Models whose traits have broken compression tools, each halved or rounded without training."""

import runpy

import pytest
import torch
from torch.utils._pytree import tree_map

from automc.config import SpaceConfig
from automc.core import ApplyRequest, Policy, Scheme
from automc.graph import analyse, count_macs
from automc.models import forward
from automc.policies import RANKINGS, Pruner
from automc.search_spaces import requested_policy


@pytest.fixture(scope="module")
def traits(shared):
    return runpy.run_path(shared / "faults/traits.py")


@torch.no_grad()
def compressed(traits, name, **request):
    """R² against the original on new inputs, and the share of the MACs that stays."""
    model, batch = traits["build"](name), traits["CASES"][name][1]
    sample, fresh = batch(128), batch(128)
    example = tree_map(lambda tensor: tensor[:2], sample)
    structure = analyse(model, example)
    policy = requested_policy(ApplyRequest(Policy(), **request), structure, (), SpaceConfig(), Scheme())
    rankings = RANKINGS["reconstruct"](model, structure, sample, None)
    small = Pruner(model, structure, sample, Scheme()).apply(policy, rankings).model
    (found,), (wanted,) = forward(small, fresh), forward(model, fresh)
    explained = 1 - (found - wanted).square().sum() / (wanted - wanted.mean(0)).square().sum()
    return float(explained), count_macs(small, example) / count_macs(model, example)


def test_padding_that_is_worked_out_in_python_changes_nothing(traits):
    twin = compressed(traits, "same_pad_twin", prune=0.5)
    assert compressed(traits, "same_pad", prune=0.5) == pytest.approx(twin, abs=1e-3)


# tests/engine/test_traits.py halves every case, and holds these two to less.
LEAST_EXPLAINED = {"pixel_shuffle": 0.3, "deconv": 0.6}


@pytest.mark.parametrize("name", LEAST_EXPLAINED)
def test_half_of_the_channels_go_and_much_of_the_answer_stays(traits, name):
    explained, macs = compressed(traits, name, prune=0.5)
    assert explained > LEAST_EXPLAINED[name]
    assert macs < 0.7


@pytest.mark.parametrize("name", ["nan_padding", "raw_columns", "tied"])
def test_five_bits_lose_little(traits, name):
    assert compressed(traits, name, bits=5)[0] > 0.95
