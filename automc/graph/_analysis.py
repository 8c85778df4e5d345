"""Finds what can be pruned in a model, from one trace of it."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves

from automc.core import Structure
from automc.graph._blocks import branch_ends, find_branches
from automc.graph._channels import ChannelMap
from automc.graph._checks import Checker
from automc.graph._features import find_features, find_layer_norms
from automc.graph._groups import find_groups
from automc.graph._layers import find_layers
from automc.graph._left_whole import other_weights
from automc.graph._trace import Call, stored_shapes, trace


@contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """A deep model's trace and copies are so many small objects that full collections would cost more than they do."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_garbage_collector_paused()
def analyse(model: nn.Module, example: Any, out_of_time: Callable[[], bool] = lambda: False) -> Structure:
    """A model's structure, in which each group and block has been tried. What there is no time to try stays whole.

    `example` is a batch of two or more, so that a reshape which spills into the batch axis is noticed.
    """
    traced = trace(model, example)
    channels, branches = ChannelMap(traced.calls), find_branches(traced.calls)
    layers = find_layers(model, traced.calls, len(tree_leaves(example)[0]))
    candidates, left_whole = find_groups(channels)
    checker = Checker(model, example, traced, channels.parts, layers, out_of_time)
    blocks = checker.removable([branch for branch in branches if branch.modules])
    groups = checker.narrowable(list(candidates.values()))

    narrowed = {name for group in groups.values() for name, _ in group.tensors}
    pruned_roots = {root for name in groups for root in channels.roots(channels.layer_outputs[name]).tolist()}

    def is_narrowed(call: Call) -> bool:
        found = channels.of(call.outputs[0])
        return found is not None and not pruned_roots.isdisjoint(channels.roots(found.ids).tolist())

    producers = {name for group in groups.values() for name in group.producers}
    reasons = left_whole | checker.reasons
    for name, reason in other_weights(model, traced.calls, narrowed, is_narrowed).items():
        reasons.setdefault(name, reason)
    return Structure(
        layers=layers,
        groups=groups,
        blocks=blocks,
        branch_ends=branch_ends(branches, traced.calls),
        features=find_features(traced, branches, channels, example),
        left_whole={name: reason for name, reason in reasons.items() if name not in producers},
        shapes=stored_shapes(model),
        layer_norms=find_layer_norms(traced.returned, channels, narrowed),
        complete=checker.complete,
    )


def find_layers_only(model: nn.Module, example: Any) -> Structure:
    """A structure with no groups, blocks or features, which is all that quantization needs. It takes one pass."""
    calls = trace(model, example).calls
    return Structure(
        layers=find_layers(model, calls, len(tree_leaves(example)[0])),
        groups={},
        blocks={},
        branch_ends=branch_ends(find_branches(calls), calls),
        features={},
        left_whole=other_weights(model, calls, (), lambda call: all(value.live for value in call.inputs[:2])),
        shapes=stored_shapes(model),
    )
