"""Follows every channel through a trace, to learn which channels can only be removed together.

Each output channel of a layer gets a new id. A sum joins the ids that meet in it, a concatenation lines them up,
an operation on equal parts joins each part's nth id, and one that is not understood fixes them. This is the
dependency graph of Fang et al. (DepGraph, 2023), kept for each channel instead of each layer, so that padded and
concatenated tensors need no offsets.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from automc.graph._layers import RECURRENT, TABLES, TRANSPOSED, groups_of, layer_of
from automc.graph._reshapes import REARRANGEMENTS, keeps_order, layout, marked, rearranged, source_axis
from automc.graph._trace import Call, Value

Ids = NDArray[np.int64]

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "abs", "exp", "sqrt", "rsqrt", "erf", "maximum", "minimum"),
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid"),
    *("hardtanh", "hardswish", "hardsigmoid", "clamp", "clip", "clone", "detach", "to", "float", "square", "log"),
    *("zeros_like", "masked_fill", "where", "addcmul", "reciprocal", "sin", "cos", "clamp_min", "nan_to_num"),
    "type_as",
}
_CONCATENATIONS = {"cat", "concat", "concatenate"}
_NORM_AXES = {"batch_norm": 1, "instance_norm": 1, "prelu": 1, "layer_norm": -1, "rms_norm": -1, "group_norm": 1}
# Each with the position of its `dim` argument.
_REDUCTIONS = {"mean": 1, "sum": 1, "amax": 1, "var": 1, "std": 1, "norm": 2, "linalg_vector_norm": 2}
# These work within the last two axes, and so on each head alone.
_ATTENDING = {"scaled_dot_product_attention", "matmul"}


@dataclass(frozen=True)
class ChannelIds:
    """The axis of a tensor that runs over channels, and the id at each index."""

    axis: int
    ids: Ids


@dataclass(frozen=True)
class _Folded:
    """Channels that a reshape has spread over several axes, as in the middle of a shuffle, or for attention's heads."""

    marks: Tensor
    ids: Ids
    parts: int
    """The length of the outer axis, when they were first spread."""


class _NotUnderstood(Exception):
    """A call moves channels in a way that pruning would disturb, or that is not known here."""


class ChannelMap:
    """The ids of the channels in every tensor of a trace, and which of them are coupled."""

    def __init__(self, calls: list[Call]) -> None:
        self.tensors: dict[tuple[str, int], Ids] = {}
        """The id of each index, along each axis of a parameter or buffer that runs over channels."""
        self.layer_inputs: dict[str, Ids] = {}
        self.layer_outputs: dict[str, Ids] = {}
        self.normalised: dict[str, Ids] = {}
        """The channels over which each module takes a mean or a variance."""
        self.parts: list[int] = []
        """The number of parts in each split and shuffle, and each head's size. Narrowing must not change them."""
        self._channels: dict[Value, ChannelIds] = {}
        self._folded: dict[Value, _Folded] = {}
        self._parents: list[int] = []
        self._fixed: list[tuple[Ids, str]] = []
        # For an axis of a constant: its ids, and the calls that are known to take it as channels.
        self._constants: dict[tuple[Value, int], tuple[Ids, set[Call]]] = {}
        for call in calls:
            self._follow(call)
        self._fix_tied_constants()
        self._roots = np.array([self._root(each) for each in range(len(self._parents))], dtype=np.int64)

    def roots(self, ids: Ids) -> Ids:
        """One id for all the channels that have been joined."""
        return self._roots[ids]

    def of(self, value: Value) -> ChannelIds | None:
        return self._channels.get(value)

    def fixed(self) -> dict[int, str]:
        """The roots that must stay, with the reason for each."""
        return {root: reason for ids, reason in reversed(self._fixed) for root in self.roots(ids).tolist()}

    def _root(self, channel: int) -> int:
        while self._parents[channel] != channel:
            self._parents[channel] = self._parents[self._parents[channel]]
            channel = self._parents[channel]
        return channel

    def _new(self, count: int, fixed_because: str | None = None) -> Ids:
        ids = np.arange(len(self._parents), len(self._parents) + count)
        self._parents.extend(ids.tolist())
        if fixed_because:
            self._fixed.append((ids, fixed_because))
        return ids

    def _join(self, first: Ids, second: Ids) -> None:
        if first is not second:
            for one, other in zip(first.tolist(), second.tolist(), strict=True):
                self._parents[self._root(other)] = self._root(one)

    def _join_parts(self, ids: Ids, parts: int) -> Ids:
        """Keeps equal parts equal. Returns the first."""
        if parts == 1:
            return ids
        first, *others = np.split(ids, parts)
        for other in others:
            self._join(first, other)
        return first

    def _join_runs(self, ids: Ids, length: int) -> Ids:
        """Makes each run of consecutive channels one. Returns the first of each."""
        return self._join_parts(ids.reshape(-1, length).T.ravel(), length)

    def _fix(self, values: list[Value], reason: str) -> None:
        for tracked in (self._channels, self._folded):
            self._fixed += [(tracked[value].ids, reason) for value in values if value in tracked]

    def _along(self, value: Value, axis: int) -> Ids:
        """The ids along one axis of a value; fixed ones, if its channels lie elsewhere."""
        axis %= len(value.shape)
        if value in self._channels and self._channels[value].axis == axis:
            return self._channels[value].ids
        self._fix([value], "its channels are used as positions")
        return self._new(value.shape[axis], "its channels are tied to a tensor of fixed width")

    def _bind(self, value: Value | None, axis: int, ids: Ids, user: Call) -> None:
        """Makes an axis of one of `user`'s operands run over these channels.

        A constant is followed back to the parameters behind it, as for `gain[:, None, None]`, a frozen norm's scale,
        or a slice of a position table.
        """
        if value is None:
            return
        axis %= len(value.shape)
        if value.live or value in self._channels:
            self._join(ids, self._along(value, axis))
            return
        is_new = (value, axis) not in self._constants
        known, users = self._constants.setdefault((value, axis), (ids, set()))
        self._join(known, ids)
        users.add(user)
        if value.stored:
            self.tensors.setdefault((value.stored, axis), ids)
        elif is_new and value.producer and (sources := _sources(value.producer, axis)):
            for source, its_axis in sources:
                self._bind(source, its_axis, ids, value.producer)
        elif is_new:
            self._fixed.append((ids, "its channels meet a computed weight"))

    def _fix_tied_constants(self) -> None:
        """Keeps tied weights whole, since a weight cannot be narrowed for one of its users alone."""
        for (value, _), (ids, users) in self._constants.items():
            if others := [call for call in value.users if call not in users]:
                user = others[0].module or f"`{others[0].name}`"
                self._fixed.append((ids, f"{value.stored or 'one of its weights'} is also used by {user}"))

    def _follow(self, call: Call) -> None:
        try:
            if name := layer_of(call):
                self._channels[call.outputs[0]] = self._layer(call, name)
            elif call.name in TABLES:
                self._channels[call.outputs[0]] = self._table(call)
            elif not any(value in self._channels or value in self._folded for value in call.inputs):
                return
            elif folded := [value for value in dict.fromkeys(call.inputs) if value in self._folded]:
                self._follow_folded(call, folded)
            elif call.name in REARRANGEMENTS:
                self._rearrangement(call)
            elif call.name in ("chunk", "split", "tensor_split", "unbind"):
                self._split(call)
            elif call.name in RECURRENT:
                self._recurrent(call)
            elif _is_norm_statistic(call, self._channels.get(call.inputs[0])):
                self.normalised[call.module] = self._channels[call.inputs[0]].ids
            else:
                self._channels[call.outputs[0]] = self._operation(call)
        except _NotUnderstood:
            self._fix(call.inputs, f"its channels pass through `{call.name}`")
        self._fix([value for value in call.outputs if value.is_output], "its channels are the model's output")

    def _follow_folded(self, call: Call, folded: list[Value]) -> None:
        if call.name == "unbind":
            # Queries, keys and values that one layer has computed together.
            fused = self._folded[call.inputs[0]]
            for value, marks in zip(call.outputs, fused.marks.unbind(call.argument(1, "dim", 0)), strict=True):
                self._folded[value] = _Folded(marks, fused.ids, fused.parts)
            return
        if call.name in REARRANGEMENTS and self._refold(call):
            return
        for value in folded:
            self._as_heads(value)
        self._follow(call)

    def _layer(self, call: Call, name: str) -> ChannelIds:
        source, weight, groups = call.argument(0, "input"), call.argument(1, "weight"), groups_of(call)
        axis = len(source.shape) - len(weight.shape) + 1
        output_axis, input_axis = (1, 0) if call.name in TRANSPOSED else (0, 1)
        inputs = self._along(source, axis)
        if 1 < groups == len(inputs):
            outputs = inputs.repeat(weight.shape[0] // groups)
        else:
            outputs = self._new(weight.shape[output_axis])
            self._join_parts(outputs, groups)
            self._bind(weight, input_axis, self._join_parts(inputs, groups), call)
        self._bind(weight, output_axis, outputs, call)
        self._bind(call.argument(2, "bias"), 0, outputs, call)
        self.layer_inputs[name], self.layer_outputs[name] = inputs, outputs
        return ChannelIds(axis, outputs)

    def _table(self, call: Call) -> ChannelIds:
        weight = call.argument(1, "weight")
        if weight is None or weight.stored is None or len(weight.shape) != 2:
            raise _NotUnderstood
        self._fix(call.inputs, f"its channels pass through `{call.name}`")
        ids = self._new(weight.shape[1])
        self._bind(weight, 1, ids, call)
        return ChannelIds(len(call.outputs[0].shape) - 1, ids)

    def _recurrent(self, call: Call) -> None:
        """The rule for a recurrent layer, which can read fewer channels, but keeps its own."""
        source, *others = call.inputs
        self._fix(others, f"its channels are the state of `{call.name}`")
        weights = [value for value in others if ".weight_ih_l0" in f".{value.stored}"]
        if not weights:
            raise _NotUnderstood
        for weight in weights:
            self._bind(weight, 1, self._along(source, -1), call)

    def _as_heads(self, value: Value) -> None:
        """Work is done on folded channels, so the outer axis counts heads, and each head's channels go together."""
        folded = self._folded[value]
        axes, positions = layout(folded.marks)
        if len(axes) != 2:
            raise _NotUnderstood
        outer = int(positions[0, 1] > positions[1, 0])
        heads = folded.ids[positions.T if outer else positions]
        self._channels[value] = ChannelIds(axes[outer], self._join_runs(heads.ravel(), heads.shape[1]))
        self.parts.append(heads.shape[1])
        del self._folded[value]

    def _suits_attention(self, value: Value) -> bool:
        return value not in self._channels or self._channels[value].axis < len(value.shape) - 2

    def _split(self, call: Call) -> None:
        source, count = call.inputs[0], len(call.outputs)
        if source not in self._channels:
            raise _NotUnderstood
        channels = self._channels[source]
        if call.name == "unbind":
            gone = call.argument(1, "dim", 0) % len(source.shape)
            if gone == channels.axis:
                raise _NotUnderstood
            if gone < channels.axis:
                channels = ChannelIds(channels.axis - 1, channels.ids)
        widths = {value.shape[channels.axis] for value in call.outputs}
        if len(widths) > 1:
            raise _NotUnderstood
        if widths != {len(channels.ids)}:
            channels = ChannelIds(channels.axis, self._join_parts(channels.ids, count))
            self.parts.append(count)
        self._channels |= dict.fromkeys(call.outputs, channels)

    def _operation(self, call: Call) -> ChannelIds:
        if len(call.outputs) != 1:
            raise _NotUnderstood
        if call.name in _ELEMENTWISE or (call.name in _ATTENDING and all(map(self._suits_attention, call.inputs))):
            return self._elementwise(call)
        if call.name in _CONCATENATIONS or call.name == "stack":
            return self._concatenation(call)
        if call.inputs[0] not in self._channels:
            raise _NotUnderstood
        channels, rank = self._channels[call.inputs[0]], len(call.inputs[0].shape)
        if call.name in _NORM_AXES:
            return self._norm(call, channels)
        if call.name in _REDUCTIONS:
            return _reduced(call, channels)
        if call.name == "softmax" and call.argument(1, "dim") not in (None, channels.axis, channels.axis - rank):
            return channels
        if call.name == "pad":
            return self._padding(call, channels)
        if call.name == "glu":
            is_halved = call.outputs[0].shape[channels.axis] < len(channels.ids)
            return ChannelIds(channels.axis, self._join_parts(channels.ids, 2 if is_halved else 1))
        if call.name == "pixel_shuffle" and channels.axis == rank - 3:
            return ChannelIds(channels.axis, self._join_runs(channels.ids, call.argument(1, "upscale_factor") ** 2))
        spatial = "pool" in call.name or call.name == "interpolate"
        if spatial and channels.axis == 1 and call.outputs[0].shape[1] == len(channels.ids):
            return channels
        raise _NotUnderstood

    def _elementwise(self, call: Call) -> ChannelIds:
        tracked = (value for value in call.inputs if value in self._channels)
        widest = max(tracked, key=lambda value: len(self._channels[value].ids))
        ids, from_end = self._channels[widest].ids, self._channels[widest].axis - len(widest.shape)
        if len(call.outputs[0].shape) < len(widest.shape) or call.outputs[0].shape[from_end] != len(ids):
            raise _NotUnderstood
        for value in call.inputs:
            if len(value.shape) < -from_end or value.shape[from_end] == 1:
                self._fix([value], "its channels are broadcast")
            elif value.shape[from_end] < len(ids):
                # Grouped-query attention: each head of keys and values serves a run of queries.
                self._bind(value, from_end, self._join_runs(ids, len(ids) // value.shape[from_end]), call)
            else:
                self._bind(value, from_end, ids, call)
        return ChannelIds(len(call.outputs[0].shape) + from_end, ids)

    def _concatenation(self, call: Call) -> ChannelIds:
        channels = next(self._channels[value] for value in call.inputs if value in self._channels)
        along, axis = _joined_axis(call), channels.axis
        if along == axis and call.name != "stack":
            return ChannelIds(axis, np.concatenate([self._along(value, axis) for value in call.inputs]))
        # A class token has the channels of the tokens that it joins. An empty cache has none.
        for value in call.inputs:
            if prod(value.shape):
                self._bind(value, axis, channels.ids, call)
        if call.name == "stack" and along <= axis:
            axis += 1
        return ChannelIds(axis, channels.ids)

    def _norm(self, call: Call, channels: ChannelIds) -> ChannelIds:
        source, *parameters = call.inputs
        if channels.axis != _NORM_AXES[call.name] % len(source.shape):
            raise _NotUnderstood
        if any(len(value.shape) > 1 for value in parameters):
            raise _NotUnderstood
        if call.name == "group_norm":
            self._join_parts(channels.ids, groups := call.argument(1, "num_groups"))
            self.parts.append(groups)
        if call.name in ("layer_norm", "rms_norm"):
            self.normalised[call.module] = channels.ids
        for value in parameters:
            if value.shape == channels.ids.shape:
                self._bind(value, 0, channels.ids, call)
        return channels

    def _rearrangement(self, call: Call) -> None:
        source = call.inputs[0]
        if source not in self._channels or not _rearranges_one_tensor(call):
            raise _NotUnderstood
        ids = self._channels[source].ids
        marks = rearranged(call, marked(source.shape, self._channels[source].axis))
        axes, positions = layout(marks)
        if len(axes) == 1 and keeps_order(positions, len(ids)):
            self._channels[call.outputs[0]] = ChannelIds(axes[0], ids[positions])
        elif len(axes) in (2, 3) and _holds_each_once(positions, len(ids)):
            self._folded[call.outputs[0]] = _Folded(marks, ids, len(positions))
        else:
            raise _NotUnderstood

    def _refold(self, call: Call) -> bool:
        """Follows folded channels through a rearrangement. False if it slices or repeats them, as it may heads."""
        folded = self._folded.get(call.inputs[0])
        if folded is None or not _rearranges_one_tensor(call):
            raise _NotUnderstood
        marks = rearranged(call, folded.marks)
        axes, positions = layout(marks)
        each_once = _holds_each_once(positions, len(folded.ids))
        is_one_of_fused = len(np.unique(positions)) == positions.size == len(folded.ids) // folded.parts
        if len(axes) == 1 and each_once:
            self._channels[call.outputs[0]] = ChannelIds(axes[0], folded.ids[positions])
            self._join_parts(folded.ids, folded.parts)
            self.parts.append(folded.parts)
        elif (len(axes) in (2, 3) and each_once) or (len(axes) == 2 and is_one_of_fused and not _slices_heads(folded)):
            self._folded[call.outputs[0]] = _Folded(marks, folded.ids, folded.parts)
        else:
            return False
        return True

    def _padding(self, call: Call, channels: ChannelIds) -> ChannelIds:
        start = 2 * (len(call.inputs[0].shape) - 1 - channels.axis)
        before, after = call.argument(1, "pad")[start : start + 2] or (0, 0)
        if min(before, after) < 0 or (before + after and call.argument(2, "mode", "constant") != "constant"):
            raise _NotUnderstood
        reason = "its channels are added to padding of a fixed width"
        ids = np.concatenate([self._new(before, reason), channels.ids, self._new(after, reason)])
        return ChannelIds(channels.axis, ids)


def _slices_heads(folded: _Folded) -> bool:
    """Whether all of a layer's channels lie on two axes, so that a part of them is half of each head, as in RoPE."""
    axes, positions = layout(folded.marks)
    return len(axes) == 2 and positions.size == len(folded.ids)


def _holds_each_once(positions: Ids, count: int) -> bool:
    return np.array_equal(np.sort(positions, axis=None), np.arange(count))


def _rearranges_one_tensor(call: Call) -> bool:
    return (len(call.inputs) == 1 or call.name == "expand_as") and prod(call.outputs[0].shape) > 0


def _joined_axis(call: Call) -> int:
    return call.argument(1, "dim", call.kwargs.get("axis", 0)) % len(call.outputs[0].shape)


def _reduced_axes(call: Call) -> list[int]:
    rank, dim = len(call.inputs[0].shape), call.argument(_REDUCTIONS[call.name], "dim", call.kwargs.get("axis"))
    if dim is None or isinstance(dim, bool):  # `var(False)` sets its correction.
        return list(range(rank))
    return (np.atleast_1d(dim) % rank).tolist()


def _reduced(call: Call, channels: ChannelIds) -> ChannelIds:
    axes = _reduced_axes(call)
    if channels.axis in axes:
        raise _NotUnderstood
    if len(call.outputs[0].shape) == len(call.inputs[0].shape):
        return channels
    return ChannelIds(channels.axis - sum(axis < channels.axis for axis in axes), channels.ids)


def _is_norm_statistic(call: Call, channels: ChannelIds | None) -> bool:
    """Whether a call is the mean or variance of a hand-written layer norm: one that only shifts or scales channels."""
    if channels is None or call.name not in ("mean", "var", "std") or _reduced_axes(call) != [channels.axis]:
        return False
    shape, pending = call.inputs[0].shape, list(call.outputs)
    while pending:
        value = pending.pop()
        if value.is_output or len(value.shape) != len(shape):
            return False
        if any(user.name not in _ELEMENTWISE for user in value.users):
            return False
        pending += [user.outputs[0] for user in value.users if user.outputs[0].shape != shape]
    return True


def _sources(call: Call, axis: int) -> list[tuple[Value, int]]:
    """The operands from which a call takes one axis of its output unchanged, each with its own axis for that."""
    shape = call.outputs[0].shape
    if call.name in REARRANGEMENTS and _rearranges_one_tensor(call):
        found = source_axis(call, axis)
        return [] if found is None else [(call.inputs[0], found)]
    if call.name == "interpolate" and axis == 1:
        return [(call.inputs[0], 1)]
    if call.name in _ELEMENTWISE or (call.name in _CONCATENATIONS and _joined_axis(call) != axis):
        from_end = axis - len(shape)
        return [(each, from_end) for each in call.inputs if len(each.shape) >= -from_end and each.shape[from_end] > 1]
    return []
