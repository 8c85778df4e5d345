"""Writes an int8 graph from a float one and its ranges, in the standard QuantizeLinear/DequantizeLinear form."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

from automc.runtimes._calibration import Ranges
from automc.runtimes._int8_plan import plan_int8
from automc.runtimes._onnx_graph import attributes, replace_nodes

# Without VNNI, x86 sums two products in 16 bits: 2 × 255 × 64 fits, and anything more saturates.
WEIGHT_LEVELS = 64
ACTIVATION_LEVELS = 255
_BIAS_LEVELS = 2**30
# The direct convolution kernels read channels in fours, so an RGB input is faster with a fourth, empty channel.
_CHANNEL_ALIGNMENT = 4


@dataclass(frozen=True)
class _Integers:
    name: str
    step: float
    grid: tuple[str, str]
    """The names of its scale and its zero point."""


def quantize(model: ModelProto, layers: Collection[str], ranges: Ranges) -> ModelProto:
    """A new graph in which `layers`, and what lies between them, run in int8."""
    result = ModelProto()
    result.CopyFrom(model)
    plan, writer = plan_int8(model.graph, layers), _Writer(result, ranges)
    for original in model.graph.node:
        name = original.output[0]
        node = NodeProto()
        node.CopyFrom(original)
        if name in plan.moving:
            writer.move(node)
            continue
        if name in plan.layers:
            writer.convert_layer(node)
        elif name in plan.rescaling:
            node.input[:] = [writer.dequantized(operand) for operand in node.input]
        writer.emit(node, plan.results.get(name))
    replace_nodes(result.graph, writer.nodes)
    return result


class _Writer:
    def __init__(self, model: ModelProto, ranges: Ranges) -> None:
        self.nodes: list[NodeProto] = []
        self._graph, self._ranges = model.graph, dict(ranges)
        self._floats = {tensor.name: tensor for tensor in model.graph.initializer}
        self._integers: dict[str, _Integers] = {}
        self._written: set[str] = set()
        self._serial = 0

    def emit(self, node: NodeProto, result: str | None) -> None:
        """Adds a node. With `result`, that tensor is its output, rounded, and the clamps in between are left out."""
        if result:
            node.output[0] = self._fresh()
            self.nodes.append(node)
            self._offer_float(result, self._round(result, node.output[0]))
        elif node.output[0] not in self._written:
            self.nodes.append(node)

    def move(self, node: NodeProto) -> None:
        name, source = node.output[0], self._integer(node.input[0])
        node.input[0], node.output[0] = source.name, self._fresh()
        if node.op_type == "Pad":
            node.input[2:3] = [source.grid[1]]
        self.nodes.append(node)
        self._integers[name] = _Integers(node.output[0], source.step, source.grid)
        self._offer_float(name, self._integers[name])

    def dequantized(self, name: str) -> str:
        """Each reader gets its own DequantizeLinear, which the runtime then fuses into it."""
        integers = self._integer(name)
        return self._add("DequantizeLinear", [integers.name, *integers.grid])

    def convert_layer(self, node: NodeProto) -> None:
        weight = numpy_helper.to_array(self._floats[node.input[1]])
        missing = -weight.shape[1] % _CHANNEL_ALIGNMENT
        if (
            missing
            and node.op_type == "Conv"
            and attributes(node).get("group", 1) == 1
            and self._is_input(node.input[0])
        ):
            amounts = [(0, missing * (axis == 1)) for axis in range(weight.ndim)]
            weight = np.pad(weight, amounts)
            padded = self._add("Pad", [node.input[0], self._constant(np.array(amounts, np.int64).T.ravel())])
            self._ranges[padded] = self._ranges[node.input[0]]
            node.input[0] = padded
        self._store_weights(node, weight)
        node.input[0] = self.dequantized(node.input[0])

    def _is_input(self, name: str) -> bool:
        return any(value.name == name for value in self._graph.input)

    def _store_weights(self, node: NodeProto, weight: NDArray[Any]) -> None:
        axis = 0 if node.op_type == "Conv" or attributes(node).get("transB") else 1
        input_step = self._integer(node.input[0]).step
        bias = numpy_helper.to_array(self._floats[node.input[2]]) if any(node.input[2:]) else None
        steps = np.abs(np.moveaxis(weight, axis, 0)).reshape(weight.shape[axis], -1).max(1) / WEIGHT_LEVELS
        if bias is not None:
            # A dead channel has tiny weights, and its bias would overflow in steps as fine as theirs.
            steps = np.maximum(steps, np.abs(bias) / input_step / _BIAS_LEVELS)
        steps = np.maximum(steps, 1e-12).astype(np.float32)
        shape = [-1 if index == axis else 1 for index in range(weight.ndim)]
        levels = np.round(weight / steps.reshape(shape)).astype(np.int8)
        stored = [levels, steps, np.zeros(len(steps), np.int8)]
        node.input[1] = self._add("DequantizeLinear", [self._constant(array) for array in stored], axis=axis)
        if bias is not None:
            steps = steps * np.float32(input_step)
            stored = [np.round(bias / steps).astype(np.int32), steps]
            node.input[2] = self._add("DequantizeLinear", [self._constant(array) for array in stored], axis=0)

    def _integer(self, name: str) -> _Integers:
        return self._integers.get(name) or self._round(name, name)

    def _round(self, name: str, source: str) -> _Integers:
        low, high = self._ranges[name]
        step = float(np.float32(max(high - low, 1e-6) / ACTIVATION_LEVELS))
        grid = self._constant(np.array(step, np.float32)), self._constant(np.array(round(-low / step), np.uint8))
        self._integers[name] = _Integers(self._add("QuantizeLinear", [source, *grid]), step, grid)
        return self._integers[name]

    def _offer_float(self, name: str, integers: _Integers) -> None:
        """Keeps a tensor's name alive for float readers. It is dropped later if there are none."""
        self.nodes.append(helper.make_node("DequantizeLinear", [integers.name, *integers.grid], [name]))
        self._written.add(name)

    def _add(self, operator: str, inputs: list[str], **settings: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [self._fresh()], **settings))
        return self.nodes[-1].output[0]

    def _constant(self, array: NDArray[Any]) -> str:
        self._graph.initializer.append(numpy_helper.from_array(array, self._fresh()))
        return self._graph.initializer[-1].name

    def _fresh(self) -> str:
        self._serial += 1
        return f"int8/{self._serial}"
