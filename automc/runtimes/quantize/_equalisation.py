"""Equalisation: uneven channels are divided by a scale each, so that one int8 range suits them all.

The layers that write and read them absorb the scales, as in Nagel et al. (Data-Free Quantization, 2019). The scales
come from calibrated ranges, as in Xiao et al. (SmoothQuant, 2023). Unlike either, they also pass through residual sums,
squeeze-excite and SiLU, and are only used where a model of the rounding noise says that they help.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from automc.runtimes._layers import marked_layer, weight_of
from automc.runtimes._onnx_graph import OnnxGraph, attributes
from automc.runtimes.quantize._formats import ACTIVATION_LEVELS, Floats
from automc.runtimes.quantize._observer import TensorStatistics
from automc.runtimes.quantize._plan import GATES, Int8Plan

# With each of these, a channel's scale passes from the first operand to the result.
_KEEPING_CHANNELS = ("GlobalAveragePool", "AveragePool", "MaxPool", "LeakyRelu", "Identity", "Resize")
_ROWS_TO_JUDGE = 64
# A channel that matters less than this share of the most important is not stretched to its few calibrated values.
_LEAST_IMPORTANCE = 0.1
_LEAST_GAIN = 1.2
# Scales that no layer can absorb take an operator of their own, which is worth its time only against real harm.
_LEAST_COSTLY_GAIN, _HARMFUL_NOISE = 2.0, 1e-3
# SiLU's values are rounded twice, and mostly lie within a few steps of zero. These were chosen on EfficientNet-B0.
_LEAST_GATED_IMPORTANCE, _LEAST_GATED_GAIN, _HARMFUL_GATED_NOISE = 0.03, 1.3, 1e-3


@dataclass
class ScaleGroup:
    """Tensors that must share their channels' scales."""

    tensors: list[str]
    readers: list[NodeProto] = field(default_factory=list)
    """The layers that absorb them."""
    is_costly: bool = False
    """Whether they need an operator of their own, where the tensors meet floats."""
    is_gated: bool = False
    """Whether a sigmoid reads one of them, as in SiLU, and so needs the scales undone."""
    is_clipped: bool = False
    """Whether a range stands for an upper clamp, such as ReLU6's."""


def channel_axis(layer: NodeProto) -> int:
    """The channel axis of a layer's input."""
    return 1 if layer.op_type == "Conv" else -1


def is_centred(plan: Int8Plan, name: str, readers: Collection[NodeProto]) -> bool:
    """Whether an equalised tensor also loses its means, as a table's columns should: only a bias can restore them."""
    is_from_float = name not in plan.results.values() and name not in plan.moving
    return is_from_float and all(node.op_type == "Gemm" and node.output[0] in plan.layers for node in readers)


def find_groups(graph: OnnxGraph, plan: Int8Plan, fixed: Collection[str]) -> list[ScaleGroup]:
    """The groups that can be equalised. The layers in `fixed` cannot have their columns rescaled."""
    writers, readers = graph.writers(), graph.readers()
    layers = [node for node in graph.nodes if node.output[0] in plan.layers or node.output[0] in plan.sequences]
    group_of = {name: ScaleGroup([name]) for name in sorted(plan.integers | {node.input[0] for node in layers})}
    blocked: set[str] = set()
    for node in graph.nodes:
        if node.output[0] not in plan.rescaling and node.output[0] not in plan.moving:
            continue
        results = [plan.results[node.output[0]]] if node.output[0] in plan.results else list(node.output)
        if node.op_type in GATES:
            blocked.update(results)
        elif carried := _carried(graph, node, writers):
            merged = ScaleGroup(sorted({each for name in carried + results for each in group_of[name].tensors}))
            group_of |= dict.fromkeys(merged.tensors, merged)
        else:
            blocked.update(node.input, results)

    in_int8 = plan.layers | plan.rescaling | plan.moving
    written = {*plan.results.values(), *plan.moving}
    axes = defaultdict(set)
    for node in layers:
        group = group_of[node.input[0]]
        group.readers.append(node)
        axes[group.tensors[0]].add(channel_axis(node) if graph.rank(node.input[0]) != 2 else 1)
        if marked_layer(node) in fixed or (node.output[0] in plan.sequences and node.input[0] in plan.integers):
            blocked.add(node.input[0])
    for name, group in group_of.items():
        group.is_gated |= any(node.op_type == "Sigmoid" and node.output[0] in in_int8 for node in readers[name])
        group.is_clipped |= name in written and writers[name].op_type == "Clip"
        meets_floats = name in graph.output_names or any(node.output[0] not in in_int8 for node in readers[name])
        group.is_costly |= name not in written or meets_floats
    groups = {group.tensors[0]: group for group in group_of.values()}
    return [each for first, each in groups.items() if len(axes[first]) == 1 and blocked.isdisjoint(each.tensors)]


def _carried(graph: OnnxGraph, node: NodeProto, writers: Mapping[str, NodeProto]) -> list[str]:
    """The operands whose channels' scales the result would have too. Empty if it mixes or moves channels."""
    shapes = [graph.shape(name) for name in (node.input[0], *node.input[1:2], node.output[0])]
    first, result = shapes[0], shapes[-1]
    if first is None or result is None or first[1:2] != result[1:2]:
        return []
    if node.op_type in _KEEPING_CHANNELS:
        return [node.input[0]]
    if node.op_type in ("Flatten", "Reshape") and {*first[2:], *result[2:]} <= {1}:
        return [node.input[0]]
    if node.op_type == "Add" and shapes[1] and (len(shapes[1]), shapes[1][1:2]) == (len(first), first[1:2]):
        return list(node.input)
    if node.op_type == "Mul":
        gated = [name for name in node.input if name not in writers or writers[name].op_type not in GATES]
        is_whole = len(gated) == 1 and graph.shape(gated[0]) == result
        return gated if is_whole else []
    return []


def choose_scales(
    graph: OnnxGraph, group: ScaleGroup, statistics: Mapping[str, TensorStatistics], weight_levels: int
) -> Floats | None:
    """The scales with the least predicted noise in the readers' outputs, or None if they would not pay."""
    seen = [statistics[name] for name in group.tensors if name in statistics]
    extents = np.array([np.maximum(each.highs.max(0), -each.lows.min(0)) for each in seen], np.float64)
    if not extents.max(1).all():
        return None
    # A pooled tensor is far narrower than the one that it came from, and each gets a range of its own.
    ranges = (extents / extents.max(1, keepdims=True)).max(0)
    models = [_NoiseModel(graph, node, statistics[node.input[0]], weight_levels) for node in group.readers]
    weights = np.sqrt(sum(model.column_energy for model in models)) + 1e-30
    least = _LEAST_GATED_IMPORTANCE if group.is_gated else _LEAST_IMPORTANCE
    ranges = np.maximum(ranges, np.minimum(least * (ranges * weights).max() / weights, 1))

    def usable(scales: Floats) -> Floats:
        scales = scales * (ranges / scales).max()
        if group.is_clipped:
            scales = np.minimum(scales, 1)
        return scales.astype(np.float32)

    def noise(scales: Floats) -> float:
        return float(np.mean([model.noise(scales) for model in models]))

    balanced = np.sqrt(ranges / np.maximum(weights, 1e-12 * weights.max()))
    best = min(map(usable, (ranges, np.sqrt(ranges), np.minimum(balanced / (balanced * ranges).max(), 1))), key=noise)
    before, after = noise(np.ones_like(best)), noise(best)
    if group.is_gated:
        return best if before > _LEAST_GATED_GAIN * after and before - after > _HARMFUL_GATED_NOISE else None
    if group.is_costly:
        return best if before > _LEAST_COSTLY_GAIN * after and before - after > _HARMFUL_NOISE else None
    return best if before > _LEAST_GAIN * after else None


class _NoiseModel:
    """The variance that rounding adds to a layer's outputs, as a share of theirs, if all errors are independent."""

    def __init__(self, graph: OnnxGraph, node: NodeProto, source: TensorStatistics, weight_levels: int) -> None:
        weight, groups = weight_of(graph, node), attributes(node).get("group", 1)
        weight = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        weight = weight[:, :: max(weight.shape[1] // _ROWS_TO_JUDGE, 1)].astype(np.float64)
        self._peaks, self._taps, self._levels = np.abs(weight).max(3), weight.shape[3], weight_levels
        self.column_energy = np.square(weight).sum((1, 3)).ravel()
        self._lows, self._highs = np.minimum(source.lows.min(0), 0), np.maximum(source.highs.max(0), 0)
        self._variances = source.sample.var(0, dtype=np.float64)
        self._signal = max(float(self.column_energy @ self._variances), 1e-30)

    def noise(self, scales: Floats) -> float:
        step = ((self._highs / scales).max() - (self._lows / scales).min()) / ACTIVATION_LEVELS
        from_inputs = step**2 / 12 * (self.column_energy @ np.square(scales, dtype=np.float64))
        by_group = scales.reshape(len(self._peaks), 1, -1)
        weight_steps = (self._peaks * by_group).max(2) / self._levels
        spreads = self._taps * (self._variances.reshape(by_group.shape) / by_group**2).sum(2)
        return float(from_inputs + (weight_steps**2 / 12 * spreads).sum()) / self._signal
