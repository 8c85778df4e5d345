"""Calibration: chooses each int8 tensor's range by its error, equalises uneven channels, and measures their means."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
from onnx import NodeProto

from automc.core import Calibration, Int8Format
from automc.runtimes._onnx_graph import OnnxGraph
from automc.runtimes.quantize._drift import measure_drifts
from automc.runtimes.quantize._equalisation import channel_axis, choose_scales, find_groups, is_centred
from automc.runtimes.quantize._formats import ACTIVATION_LEVELS, SIGMOID_REACH, Floats, encode_vector
from automc.runtimes.quantize._lowering import lowered
from automc.runtimes.quantize._observer import TensorStatistics, observe
from automc.runtimes.quantize._plan import GATES, hard_sigmoid_line, plan_int8

_USUAL = Int8Format()
_BINS = 512
_SHARES_OF_THE_EXTREME = np.geomspace(1, 0.05, 48)
# With one value from each example, a channel has shown too little of its range to be clipped.
_ENOUGH_EXAMPLES, _HEADROOM = 1000, 1.25


def calibrate(
    graph: OnnxGraph,
    layers: Collection[str],
    inputs: Any,
    threads: int = 1,
    int8: Int8Format = _USUAL,
    coded: Collection[str] = (),
) -> Calibration:
    """What `quantize_graph` needs in order to put `layers` in int8. Those in `coded` have low-bit or sparse weights."""
    graph = lowered(graph, set(layers) - set(coded), int8)
    plan, readers, writers = plan_int8(graph, layers, int8), graph.readers(), graph.writers()
    groups = find_groups(graph, plan, {*coded, *graph.tied})
    nodes = [node for node in graph.nodes if node.output[0] in plan.layers or node.output[0] in plan.sequences]
    gates = {name for name in plan.rescaling if writers[name].op_type in GATES and name in plan.calibrated}
    axes: dict[str, int | None] = dict.fromkeys(sorted(plan.calibrated - gates))
    for group in groups:
        axis = 1 if len(group.tensors) > 1 else channel_axis(group.readers[0])
        axes |= {name: axis for name in group.tensors if name in axes}
    axes |= {node.input[0]: channel_axis(node) for node in nodes}
    if not axes:
        return Calibration()
    statistics = observe(graph, axes, inputs, threads)
    for name in plan.calibrated - gates:
        if name not in graph.output_names:
            low, high = _reach(name, readers[name], readers)
            statistics[name] = statistics[name].mapped(lambda values, low=low, high=high: values.clip(low, high))
    means = {node.input[0]: statistics[node.input[0]].sample.mean(0) for node in nodes if node.output[0] in plan.layers}

    scales = {}
    for group in groups:
        first, given = group.tensors[0], statistics
        if len(group.tensors) == 1 and is_centred(plan, first, readers[first]):
            given = {first: statistics[first].mapped(lambda values, first=first: values - means[first])}
        if (chosen := choose_scales(graph, group, given, int8.weight_levels)) is not None:
            for name in group.tensors:
                scales[name] = encode_vector(chosen)
                if name in given:
                    statistics[name] = given[name].mapped(lambda values, chosen=chosen: values / chosen)

    # A value that is not finite would spoil a range that is taken anew on each run.
    sources = {node.input[0] for node in nodes if node.output[0] in plan.sequences}
    ranged = plan.calibrated | {name for name in sources if not (int8.dynamic and statistics[name].is_finite)}
    ranges = {}
    for name in sorted(ranged):
        low, high = (0.0, 1.0) if name in gates else _best_range(statistics[name])
        ranges[name] = low, min(high, _upper_clamp(graph, writers.get(name)))
    calibration = Calibration(ranges, scales, _encoded(means))
    if not gates:
        return calibration
    # Most values of SiLU and its like lie within a step or two of zero, where rounding errs one way.
    return replace(calibration, channel_drifts=_encoded(measure_drifts(graph, plan, calibration, inputs, threads)))


def _encoded(vectors: Mapping[str, Floats]) -> dict[str, str]:
    return {name: encode_vector(values) for name, values in vectors.items()}


def _reach(name: str, users: Sequence[NodeProto], readers: dict[str, list[NodeProto]]) -> tuple[float, float]:
    """The values beyond which a tensor's readers see no difference."""
    gates = [node for node in users if node.op_type in GATES]
    products = readers[gates[0].output[0]] if len(gates) == 1 else []
    if {node.op_type for node in products} != {"Mul"}:
        return -inf, inf
    low, high = -SIGMOID_REACH, SIGMOID_REACH
    if gates[0].op_type == "HardSigmoid":
        slope, middle = hard_sigmoid_line(gates[0])
        low, high = sorted([-middle / slope, (1 - middle) / slope])
    if len(users) == 1:
        return low, high
    # SiLU and hard swish are zero below the gate's reach.
    is_swish = len(users) == 2 and len(products) == 1 and name in products[0].input
    return (low if is_swish else -inf), inf


def _upper_clamp(graph: OnnxGraph, writer: NodeProto | None) -> float:
    """Such as that of ReLU6, which a range must not pass, as it takes the clamp's place."""
    if writer is None or writer.op_type != "Clip" or not any(writer.input[2:]):
        return inf
    return max(float(graph.constants.get(writer.input[2], inf)), 0.0)


def _best_range(seen: TensorStatistics) -> tuple[float, float]:
    """The one with the least squared error from rounding and clipping. It holds zero, which padding and ReLU write."""
    low, high = min(float(seen.lows.min()), 0.0), max(float(seen.highs.max()), 0.0)
    if low == high:
        return 0.0, 0.0
    if seen.positions == len(seen.lows) and seen.positions < _ENOUGH_EXAMPLES:
        return _HEADROOM * low, _HEADROOM * high
    # The sample stands for all the values, and the extremes for the rare ones that it misses.
    counts, edges = np.histogram(seen.sample[seen.sample != 0], _BINS, (low, high))
    counts = counts * seen.positions / len(seen.sample)
    if seen.positions > len(seen.sample):
        extremes = np.concatenate([seen.lows, seen.highs])
        counts += np.histogram(extremes[extremes != 0], _BINS, (low, high))[0]
    values, lows, highs = (edges[1:] + edges[:-1]) / 2, low * _SHARES_OF_THE_EXTREME, high * _SHARES_OF_THE_EXTREME
    below = np.square(np.maximum(lows[:, None] - values, 0)) @ counts
    above = np.square(np.maximum(values - highs[:, None], 0)) @ counts
    rounding = counts.sum() * np.square((highs - lows[:, None]) / ACTIVATION_LEVELS) / 12
    errors = rounding + below[:, None] + above
    at_low, at_high = np.unravel_index(errors.argmin(), errors.shape)
    return float(lows[at_low]), float(highs[at_high])
