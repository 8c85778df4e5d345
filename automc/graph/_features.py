"""Finds the modules whose outputs matter to pruning: features to distil from, and layer norms to refit."""

from collections.abc import Collection, Mapping
from math import prod
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves

from automc.core import Feature
from automc.graph._blocks import Branch
from automc.graph._channels import ChannelMap
from automc.graph._layers import groups_of, layer_of
from automc.graph._trace import Call, Trace, Value

_LAST_STAGES = 2


def find_features(trace: Trace, branches: list[Branch], channels: ChannelMap, example: Any) -> dict[str, Feature]:
    """The modules that end a convolutional network's last stages, or a transformer's middle and last blocks.

    A stage is a run of feature maps of one size. The insides of residual branches do not count: they may be removed.
    """
    in_branches = {call for branch in branches for call in branch.calls}
    removable = {
        value.stored for branch in branches if branch.modules for call in branch.calls for value in call.inputs
    }
    tensors = {
        channels.roots(ids).tobytes(): key for key, ids in reversed(channels.tensors.items()) if key[0] not in removable
    }
    around_sums = {name for branch in branches for name in branch.scope}
    stages: dict[tuple[int, ...], list[tuple[str, Value, Feature]]] = {}
    hidden_states: list[tuple[str, Feature]] = []
    ends_in_hidden_states = False
    for value, name in _outermost_modules(trace).items():
        found = channels.of(value)
        if found is None or value.is_output or value.producer in in_branches:
            continue
        if not _can_be_cached(value, found.axis, example):
            continue
        if not (tensor := tensors.get(channels.roots(found.ids).tobytes())):
            continue
        if found.axis == 1 and prod(value.shape[2:]) > 1:
            stages[value.shape[2:]] = [*stages.pop(value.shape[2:], []), (name, value, Feature(1, tensor))]
            ends_in_hidden_states = False
        elif 1 < found.axis == len(value.shape) - 1 and name in around_sums:
            hidden_states.append((name, Feature(-1, tensor)))
            ends_in_hidden_states = True
    if ends_in_hidden_states:
        return dict([hidden_states[(len(hidden_states) - 1) // 2], hidden_states[-1]])
    return dict(_stage_end(maps, trace.calls) for maps in list(stages.values())[-_LAST_STAGES:])


def _can_be_cached(value: Value, channel_axis: int, example: Any) -> bool:
    """A teacher's outputs are stored by example, and those for texts by token, so these axes must come first."""
    inputs = tree_leaves(example)
    mask = example.get("attention_mask") if isinstance(example, Mapping) else None
    if mask is not None and all(each.shape == mask.shape for each in inputs):
        return value.shape[:channel_axis] == tuple(mask.shape)
    return value.shape[0] == len(inputs[0])


def _stage_end(maps: list[tuple[str, Value, Feature]], calls: list[Call]) -> tuple[str, Feature]:
    """The last of a stage's maps that is on the model's trunk.

    One of a detector's several heads is not, since layers of its size run beside it. Nor is the expansion that an
    inverted bottleneck makes before it strides, which says no more than the far smaller map that it came from.
    """
    size = maps[0][1].shape[2:]
    layers = {call for call in calls if layer_of(call) and call.outputs[0].shape[2:] == size}
    narrowest = min(value.shape[1] for _, value, _ in maps)
    for name, value, feature in reversed(maps):
        before, after = _reached(value, forwards=False), _reached(value, forwards=True)
        reader = next((call for call in calls if call in after and layer_of(call)), None)
        strides_by_channel = reader is not None and reader not in layers and groups_of(reader) == value.shape[1]
        is_expansion = strides_by_channel and value.shape[1] > 2 * narrowest
        if layers <= before | after and not is_expansion:
            return name, feature
    return maps[-1][0], maps[-1][2]


def _reached(value: Value, forwards: bool) -> set[Call]:
    """The calls that depend on a value, or those that it depends on."""
    found: set[Call] = set()
    pending = [value]
    while pending:
        value = pending.pop()
        for call in value.users if forwards else [value.producer]:
            if call is not None and call not in found:
                found.add(call)
                pending += call.outputs if forwards else call.inputs
    return found


def _outermost_modules(trace: Trace) -> dict[Value, str]:
    """The outermost module that returns each tensor, in order of time. That is the one that outlives any pruning."""
    return {
        value: name
        for call in trace.calls
        for value in call.outputs
        for name in reversed(call.scope)
        if trace.returned.get(name) == [value]
    }


def find_layer_norms(
    returned: Mapping[str, list[Value]], channels: ChannelMap, narrowed: Collection[str]
) -> dict[str, int]:
    """The modules that normalise over channels and then scale each by a `narrowed` weight, with the channels' axis."""
    norms = {}
    for name in channels.normalised:
        values, weight = returned.get(name, []), f"{name}.weight"
        found = channels.of(values[0]) if len(values) == 1 else None
        scaled = channels.tensors.get((weight, 0))
        if found is None or scaled is None or weight not in narrowed or name in channels.layer_outputs:
            continue
        if np.array_equal(channels.roots(found.ids), channels.roots(scaled)):
            norms[name] = found.axis
    return norms
