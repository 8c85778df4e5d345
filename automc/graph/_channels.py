"""Follows every channel through a trace, to learn which channels can only be removed together.

Each layer's output channels start new lanes. A sum joins the lanes that meet in it, a concatenation lines them up,
an operation on equal parts joins each part's nth lane, and one that is not understood fixes them. This is the
dependency graph of Fang et al. (DepGraph, 2023), kept for each channel instead of each layer, so that padded and
concatenated tensors need no offsets.
"""

from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from automc.graph._layers import layer_of
from automc.graph._reshapes import REARRANGEMENTS, keeps_order, layout, marked, rearranged
from automc.graph._trace import Call, Value

Ids = NDArray[np.int64]

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "abs", "exp", "sqrt", "rsqrt", "erf", "maximum", "minimum"),
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid"),
    *("hardtanh", "hardswish", "hardsigmoid", "clamp", "clip", "clone", "detach", "to", "float"),
    *("zeros_like", "masked_fill", "where"),
}
_NORMS = {"batch_norm": 1, "instance_norm": 1, "prelu": 1, "layer_norm": -1, "rms_norm": -1, "group_norm": 1}
# These work within the last two axes, and so on each head alone.
_ATTENDING = {"scaled_dot_product_attention", "matmul"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


@dataclass(frozen=True)
class _Lanes:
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
    pass


class LaneMap:
    def __init__(self, calls: list[Call]) -> None:
        self.tensors: dict[tuple[str, int], Ids] = {}
        """The lane of each index, along each axis of a parameter or buffer that runs over channels."""
        self.layer_inputs: dict[str, Ids] = {}
        self.layer_outputs: dict[str, Ids] = {}
        self.parts: list[int] = []
        """The number of parts in each split and shuffle, and each head's size. Narrowing must not change them."""
        self._folded: dict[Value, _Folded] = {}
        self._parents: list[int] = []
        self._fixed: list[tuple[Ids, str]] = []
        self._lanes: dict[Value, _Lanes] = {}
        for call in calls:
            self._follow(call)

    def roots(self, ids: Ids) -> Ids:
        """One id for all the lanes that have been joined."""
        return np.array([self._root(lane) for lane in ids.tolist()], dtype=np.int64)

    def channels(self, value: Value) -> Ids | None:
        """The lanes of a feature map's second axis."""
        return self._lanes[value].ids if value in self._lanes and self._lanes[value].axis == 1 else None

    def fixed(self) -> dict[int, str]:
        """The roots that must stay, with the reason for each."""
        return {root: reason for ids, reason in reversed(self._fixed) for root in self.roots(ids).tolist()}

    def _root(self, lane: int) -> int:
        while self._parents[lane] != lane:
            self._parents[lane] = self._parents[self._parents[lane]]
            lane = self._parents[lane]
        return lane

    def _new(self, count: int, fixed_because: str | None = None) -> Ids:
        ids = np.arange(len(self._parents), len(self._parents) + count)
        self._parents.extend(ids.tolist())
        if fixed_because:
            self._fixed.append((ids, fixed_because))
        return ids

    def _join(self, first: Ids, second: Ids) -> None:
        for one, other in zip(first.tolist(), second.tolist(), strict=True):
            self._parents[self._root(other)] = self._root(one)

    def _tie(self, ids: Ids, parts: int) -> Ids:
        """Keeps equal parts equal. Returns the first."""
        first, *others = np.split(ids, parts)
        for other in others:
            self._join(first, other)
        return first

    def _fix(self, values: list[Value], reason: str) -> None:
        for tracked in (self._lanes, self._folded):
            self._fixed += [(tracked[value].ids, reason) for value in values if value in tracked]

    def _along(self, value: Value, axis: int) -> Ids:
        """The lanes along one axis of a value; fixed ones, if its channels lie elsewhere."""
        axis %= len(value.shape)
        if value in self._lanes and self._lanes[value].axis == axis:
            return self._lanes[value].ids
        self._fix([value], "its channels are used as positions")
        return self._new(value.shape[axis], "its channels are tied to a tensor of fixed width")

    def _own(self, value: Value | None, axis: int, ids: Ids) -> None:
        if value is None:
            return
        if value.stored is None:
            self._fixed.append((ids, "its channels meet a computed weight"))
        else:
            self._join(self.tensors.setdefault((value.stored, axis), ids), ids)

    def _follow(self, call: Call) -> None:
        try:
            if name := layer_of(call):
                self._lanes[call.outputs[0]] = self._layer(call, name)
            elif not any(value in self._lanes or value in self._folded for value in call.inputs):
                return
            elif call.name in REARRANGEMENTS:
                self._rearrangement(call)
            elif call.name == "unbind" and call.inputs[0] in self._folded:
                self._unbind(call)
            elif folded := [value for value in dict.fromkeys(call.inputs) if value in self._folded]:
                for value in folded:
                    self._as_heads(value)
                self._follow(call)
            elif call.name in ("chunk", "split", "tensor_split"):
                self._split(call)
            elif call.name in _RECURRENT or call.name.startswith("conv_transpose"):
                self._other_reader(call)
            else:
                self._lanes[call.outputs[0]] = self._operation(call)
        except _NotUnderstood:
            self._fix(call.inputs, f"its channels pass through `{call.name}`")
        self._fix([value for value in call.outputs if value.is_output], "its channels are the model's output")

    def _layer(self, call: Call, name: str) -> _Lanes:
        source, weight = call.argument(0, "input"), call.argument(1, "weight")
        axis = len(source.shape) - len(weight.shape) + 1
        groups = call.argument(6, "groups", 1) if call.name != "linear" else 1
        inputs = self._along(source, axis)
        if 1 < groups == len(inputs):
            outputs = inputs.repeat(weight.shape[0] // groups)
        else:
            outputs = self._new(weight.shape[0])
            self._tie(outputs, groups)
            self._own(weight, 1, self._tie(inputs, groups))
        self._own(weight, 0, outputs)
        self._own(call.argument(2, "bias"), 0, outputs)
        self.layer_inputs[name], self.layer_outputs[name] = inputs, outputs
        return _Lanes(axis, outputs)

    def _other_reader(self, call: Call) -> None:
        """A transposed convolution or a recurrent layer, which can read fewer channels but keeps its own."""
        source, *others = call.inputs
        self._fix(others, f"its channels are the state of `{call.name}`")
        if call.name in _RECURRENT:
            weights = [value for value in others if ".weight_ih_l0" in f".{value.stored}"]
            side, axis = 1, -1
        else:
            weights = others[:1] if call.argument(6, "groups", 1) == 1 else []
            side, axis = 0, 1 - len(others[0].shape)
        if not weights:
            raise _NotUnderstood
        for weight in weights:
            self._own(weight, side, self._along(source, axis))

    def _as_heads(self, value: Value) -> None:
        """Work is done on folded channels, so the outer axis counts heads, and each head's channels go together."""
        folded = self._folded[value]
        axes, positions = layout(folded.marks)
        if len(axes) != 2:
            raise _NotUnderstood
        outer = int(positions[0, 1] > positions[1, 0])
        heads = folded.ids[positions.T if outer else positions]
        self._lanes[value] = _Lanes(axes[outer], self._tie(heads.T.ravel(), heads.shape[1]))
        self.parts.append(heads.shape[1])
        del self._folded[value]

    def _unbind(self, call: Call) -> None:
        """Queries, keys and values that one layer has computed together."""
        folded = self._folded[call.inputs[0]]
        for value, marks in zip(call.outputs, folded.marks.unbind(call.argument(1, "dim", 0)), strict=True):
            self._folded[value] = _Folded(marks, folded.ids, folded.parts)

    def _suits_attention(self, value: Value) -> bool:
        return value not in self._lanes or self._lanes[value].axis < len(value.shape) - 2

    def _split(self, call: Call) -> None:
        source, count = call.inputs[0], len(call.outputs)
        if source not in self._lanes:
            raise _NotUnderstood
        lanes = self._lanes[source]
        widths = {value.shape[lanes.axis] for value in call.outputs}
        if widths == {len(lanes.ids)}:
            self._lanes |= dict.fromkeys(call.outputs, lanes)
        elif len(widths) == 1:
            self._lanes |= dict.fromkeys(call.outputs, _Lanes(lanes.axis, self._tie(lanes.ids, count)))
            self.parts.append(count)
        else:
            raise _NotUnderstood

    def _operation(self, call: Call) -> _Lanes:
        if len(call.outputs) != 1:
            raise _NotUnderstood
        if call.name in _ELEMENTWISE or (call.name in _ATTENDING and all(map(self._suits_attention, call.inputs))):
            return self._elementwise(call)
        if call.name in ("cat", "concat", "concatenate"):
            return self._concatenation(call)
        if call.inputs[0] not in self._lanes:
            raise _NotUnderstood
        lanes, rank = self._lanes[call.inputs[0]], len(call.inputs[0].shape)
        if call.name in _NORMS:
            return self._norm(call, lanes)
        if call.name in ("mean", "sum", "amax"):
            return self._reduction(call, lanes)
        if call.name == "softmax" and call.argument(1, "dim") not in (None, lanes.axis, lanes.axis - rank):
            return lanes
        if call.name == "pad":
            return self._padding(call, lanes)
        spatial = "pool" in call.name or call.name == "interpolate"
        if spatial and lanes.axis == 1 and call.outputs[0].shape[1] == len(lanes.ids):
            return lanes
        raise _NotUnderstood

    def _elementwise(self, call: Call) -> _Lanes:
        tracked = next(value for value in call.inputs if value in self._lanes)
        ids, from_end = self._lanes[tracked].ids, self._lanes[tracked].axis - len(tracked.shape)
        if call.outputs[0].shape[from_end] != len(ids):
            raise _NotUnderstood
        for value in call.inputs:
            if len(value.shape) < -from_end or value.shape[from_end] == 1:
                self._fix([value], "its channels are broadcast")
            elif value.live:
                self._join(ids, self._along(value, from_end))
            else:
                for source, axis in _stored_axes(value, from_end):
                    self._own(source, axis, ids)
        return _Lanes(len(call.outputs[0].shape) + from_end, ids)

    def _concatenation(self, call: Call) -> _Lanes:
        axis = next(self._lanes[value].axis for value in call.inputs if value in self._lanes)
        if call.argument(1, "dim", call.kwargs.get("axis", 0)) % len(call.outputs[0].shape) != axis:
            raise _NotUnderstood
        return _Lanes(axis, np.concatenate([self._along(value, axis) for value in call.inputs]))

    def _norm(self, call: Call, lanes: _Lanes) -> _Lanes:
        source, *parameters = call.inputs
        if lanes.axis != _NORMS[call.name] % len(source.shape) or any(len(value.shape) > 1 for value in parameters):
            raise _NotUnderstood
        if call.name == "group_norm":
            self._tie(lanes.ids, groups := call.argument(1, "num_groups"))
            self.parts.append(groups)
        for value in parameters:
            if value.shape == lanes.ids.shape:
                self._own(value, 0, lanes.ids)
        return lanes

    def _rearrangement(self, call: Call) -> None:
        source, result = call.inputs[0], call.outputs[0]
        others = call.inputs[1:]
        if others and (call.name != "expand_as" or (source not in self._lanes and source not in self._folded)):
            raise _NotUnderstood
        if folded := self._folded.get(source):
            before, ids = folded.marks, folded.ids
        else:
            before, ids = marked(source.shape, self._lanes[source].axis), self._lanes[source].ids
        marks = rearranged(call, before)
        axes, positions = layout(marks)
        each_once = np.array_equal(np.sort(positions, axis=None), np.arange(len(ids)))
        if len(axes) == 1 and (each_once if folded else keeps_order(positions, len(ids))):
            self._lanes[result] = _Lanes(axes[0], ids[positions])
            if folded:
                self._tie(ids, folded.parts)
                self.parts.append(folded.parts)
        elif (len(axes) in (2, 3) and each_once) or (len(axes) == 2 and _is_one_of_fused(folded, positions)):
            self._folded[result] = _Folded(marks, ids, folded.parts if folded else len(positions))
        else:
            raise _NotUnderstood

    def _reduction(self, call: Call, lanes: _Lanes) -> _Lanes:
        rank, reduced = len(call.inputs[0].shape), call.argument(1, "dim", call.kwargs.get("axis"))
        axes = np.atleast_1d(lanes.axis if reduced is None else reduced) % rank
        if lanes.axis in axes:
            raise _NotUnderstood
        dropped = 0 if len(call.outputs[0].shape) == rank else int((axes < lanes.axis).sum())
        return _Lanes(lanes.axis - dropped, lanes.ids)

    def _padding(self, call: Call, lanes: _Lanes) -> _Lanes:
        start = 2 * (len(call.inputs[0].shape) - 1 - lanes.axis)
        before, after = call.argument(1, "pad")[start : start + 2] or (0, 0)
        if min(before, after) < 0 or (before + after and call.argument(2, "mode", "constant") != "constant"):
            raise _NotUnderstood
        reason = "its channels are added to padding of a fixed width"
        return _Lanes(lanes.axis, np.concatenate([self._new(before, reason), lanes.ids, self._new(after, reason)]))


def _is_one_of_fused(folded: _Folded | None, positions: Ids) -> bool:
    return folded is not None and len(np.unique(positions)) == positions.size == len(folded.ids) // folded.parts


def _stored_axes(value: Value, from_end: int) -> list[tuple[Value, int]]:
    """The parameters behind `gain[:, None, None]`, or a frozen norm's scale, and their axes that run over channels."""
    width, producer = value.shape[from_end], value.producer
    if prod(value.shape) == width and producer and producer.name in _ELEMENTWISE | REARRANGEMENTS:
        sources = [source for source in producer.inputs if prod(source.shape) > 1]
        if sources and all(prod(source.shape) == width and width in source.shape for source in sources):
            return [
                found
                for source in sources
                for found in _stored_axes(source, source.shape.index(width) - len(source.shape))
            ]
    return [(value, len(value.shape) + from_end)]
