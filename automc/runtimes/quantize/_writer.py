"""Writes a quantized graph from a float one and its ranges, in the standard QuantizeLinear/DequantizeLinear form."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, numpy_helper

from automc.runtimes._onnx_graph import Builder, attributes, marked_layer, replace_nodes
from automc.runtimes.quantize._calibration import Ranges
from automc.runtimes.quantize._dynamic import DynamicWriter
from automc.runtimes.quantize._formats import InputGrid, QuantizedWeight
from automc.runtimes.quantize._fusion import fuse_convolutions
from automc.runtimes.quantize._packing import Packer
from automc.runtimes.quantize._plan import plan_int8
from automc.runtimes.quantize._projection import Projection, find_projections
from automc.runtimes.quantize._weights import WeightWriter

ACTIVATION_LEVELS = 255
# The direct convolution kernels read channels in fours, so an RGB input is faster with a fourth, idle channel.
_CHANNEL_ALIGNMENT = 4


@dataclass(frozen=True)
class _Integers:
    name: str
    step: float
    grid: tuple[str, str]
    """The names of its scale and its zero point."""


def quantize(
    model: ModelProto, layers: Collection[str], ranges: Ranges, codings: Mapping[str, QuantizedWeight] | None = None
) -> ModelProto:
    """A new graph in which `layers`, and what lies between them, run in int8, and `codings` store weights."""
    result = ModelProto()
    result.CopyFrom(model)
    codings = codings or {}
    unpacking = Builder(result.graph, "packed")
    packer = Packer(unpacking)
    plan, writer = plan_int8(model.graph, layers), _Writer(result, ranges, packer if codings else None)
    # Their weights would weigh on a file that is meant to be small.
    projections = {} if codings else find_projections(model, plan.moving)
    for original in model.graph.node:
        name, coding = original.output[0], codings.get(marked_layer(original) or "")
        node = NodeProto()
        node.CopyFrom(original)
        if name in plan.moving:
            writer.move(node, projections.get(name))
            continue
        if name in plan.layers:
            writer.convert_layer(node, coding)
        elif name in plan.dynamic:
            writer.convert_dynamic_layer(node, coding)
        elif name in plan.rescaling:
            node.input[:] = [writer.dequantized(operand) for operand in node.input]
        elif coding:
            writer.store_float_layer(node, coding)
        writer.emit(node, plan.results.get(name))
    packer.finish()
    replace_nodes(result.graph, unpacking.nodes + writer.nodes)
    if codings:
        fuse_convolutions(result.graph)
    return result


class _Writer(Builder):
    def __init__(self, model: ModelProto, ranges: Ranges, packer: Packer | None) -> None:
        super().__init__(model.graph, "int8")
        self._ranges, self._weights = dict(ranges), WeightWriter(self, packer)
        self._dynamic = DynamicWriter(self)
        self._floats = {tensor.name: tensor for tensor in model.graph.initializer}
        self._integers: dict[str, _Integers] = {}
        self._written: set[str] = set()

    def emit(self, node: NodeProto, result: str | None) -> None:
        """Adds a node. With `result`, that tensor is its output, rounded, and the clamps in between are left out."""
        if result:
            node.output[0] = self.fresh()
            self.nodes.append(node)
            self._offer_float(result, self._round(result, node.output[0]))
        elif node.output[0] not in self._written:
            self.nodes.append(node)

    def move(self, node: NodeProto, projection: Projection | None) -> None:
        name, source = node.output[0], self._integer(projection.source if projection else node.input[0])
        if projection:
            weight = self.add("DequantizeLinear", projection.weight, np.float32(1), np.int8(0))
            projected = self.add("Conv", self._dequantize(source), weight, strides=projection.strides)
            moved = self.add("QuantizeLinear", projected, *source.grid)
        else:
            moved = node.output[0] = self.fresh()
            node.input[0] = source.name
            if node.op_type == "Pad":
                node.input[2:3] = [source.grid[1]]
            self.nodes.append(node)
        self._integers[name] = _Integers(moved, source.step, source.grid)
        self._offer_float(name, self._integers[name])

    def dequantized(self, name: str) -> str:
        """Each reader gets its own DequantizeLinear, which the runtime then fuses into it."""
        return self._dequantize(self._integer(name))

    def convert_layer(self, node: NodeProto, coding: QuantizedWeight | None) -> None:
        (weight, axis), source, padding = self._weight(node), node.input[0], None
        missing = -weight.shape[1] % _CHANNEL_ALIGNMENT
        is_input = any(value.name == source for value in self._graph.input)
        if missing and is_input and node.op_type == "Conv" and attributes(node).get("group", 1) == 1:
            padding = np.zeros((2, weight.ndim), np.int64)
            padding[1, 1] = missing
            # Its weights are zeros, so a copy of any channel will do, and Gather is faster than Pad.
            source = self.add("Gather", source, np.pad(np.arange(weight.shape[1]), (0, missing)), axis=1)
            self._ranges[source] = self._ranges[node.input[0]]
        integers = self._narrow(source, coding.input) if coding and coding.input else self._integer(source)
        bias = numpy_helper.to_array(self._floats[node.input[2]]) if any(node.input[2:]) else None
        stored = self._weights.integers(weight, axis, coding, bias, integers.step, padding)
        node.input[:] = [self._dequantize(integers), *stored]

    def convert_dynamic_layer(self, node: NodeProto, coding: QuantizedWeight | None) -> None:
        if coding and coding.input:
            node.input[0] = self._dequantize(self._narrow(node.input[0], coding.input))
        levels, scales, steps = self._weights.levels(*self._weight(node), coding)
        self._dynamic.multiply(node, levels, scales, len(steps))

    def store_float_layer(self, node: NodeProto, coding: QuantizedWeight) -> None:
        node.input[1] = self._weights.floats(*self._weight(node), coding)

    def _weight(self, node: NodeProto) -> tuple[NDArray[Any], int]:
        """With its outputs first, and the axis that they had."""
        axis = 0 if node.op_type == "Conv" or attributes(node).get("transB") else 1
        return np.moveaxis(numpy_helper.to_array(self._floats[node.input[1]]), axis, 0), axis

    def _integer(self, name: str) -> _Integers:
        return self._integers.get(name) or self._round(name, name)

    def _round(self, name: str, source: str) -> _Integers:
        low, high = self._ranges[name]
        step = float(np.float32(max(high - low, 1e-6) / ACTIVATION_LEVELS))
        self._integers[name] = self._quantize(source, step, round(-low / step))
        return self._integers[name]

    def _narrow(self, name: str, grid: InputGrid) -> _Integers:
        """For this reader alone. No kernel takes fewer than eight bits, so the upper ones are left unused."""
        wide = self._quantize(name, grid.step, grid.zero)
        return _Integers(self.add("Clip", wide.name, "", np.uint8(2**grid.bits - 1)), wide.step, wide.grid)

    def _quantize(self, name: str, step: float, zero: int) -> _Integers:
        grid = self.constant(np.float32(step)), self.constant(np.uint8(zero))
        return _Integers(self.add("QuantizeLinear", name, *grid), step, grid)

    def _dequantize(self, integers: _Integers) -> str:
        return self.add("DequantizeLinear", integers.name, *integers.grid)

    def _offer_float(self, name: str, integers: _Integers) -> None:
        """Keeps a tensor's name alive for float readers. It is dropped later if there are none."""
        self.write("DequantizeLinear", [integers.name, *integers.grid], [name])
        self._written.add(name)
