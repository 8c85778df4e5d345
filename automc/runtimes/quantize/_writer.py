"""Rewrites a float graph's nodes in the QuantizeLinear/DequantizeLinear form."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np
from onnx import NodeProto, TensorProto, helper

from automc.core import Calibration, Int8Format
from automc.runtimes._layers import bias_of, output_axis, weight_of
from automc.runtimes._onnx_graph import Builder, OnnxGraph, attributes
from automc.runtimes.quantize._equalisation import is_centred
from automc.runtimes.quantize._formats import (
    ACTIVATION_LEVELS,
    FULL_RANGE,
    SIGMOID_REACH,
    Floats,
    InputGrid,
    QuantizedWeight,
    decode_vector,
)
from automc.runtimes.quantize._packing import Packer
from automc.runtimes.quantize._plan import Int8Plan, hard_sigmoid_line
from automc.runtimes.quantize._projection import Projection
from automc.runtimes.quantize._weights import WeightWriter, mean_outputs

_MOST_CHANNELS_TO_WIDEN, _SHORTEST_ROW = 256, 12


@dataclass(frozen=True)
class _Integers:
    """A tensor of eight bits."""

    name: str
    scale: float
    grid: tuple[str, str]
    """The names of its scale and its zero point."""


class Writer(Builder):
    """Rewrites nodes in order. An equalised tensor's integers stand for its channels, each divided by its scale."""

    def __init__(
        self,
        graph: OnnxGraph,
        plan: Int8Plan,
        calibration: Calibration,
        int8: Int8Format,
        packer: Packer | None = None,
        folded: Container[str] = (),
    ) -> None:
        """`folded` names the nodes whose width will be folded, which aligns their channels."""
        super().__init__(graph, "int8")
        self._weights = WeightWriter(self, packer, int8)
        self._plan, self._ranges, self._alignment = plan, calibration.ranges, int8.channel_alignment
        self._int8, self._folded = int8, folded
        self._scales = {name: decode_vector(text) for name, text in calibration.channel_scales.items()}
        self._means = {name: decode_vector(text) for name, text in calibration.channel_means.items()}
        self._drifts = {name: decode_vector(text) for name, text in calibration.channel_drifts.items()}
        readers = graph.readers()
        self._centred = {name for name in self._scales if is_centred(plan, name, readers[name])}
        self._channels_last = {node.input[0] for node in graph.nodes if node.output[0] in plan.sequences}
        self._ranks = {
            node.input[0]: graph.rank(node.input[1]) for node in graph.nodes if node.output[0] in plan.layers
        }
        self._integers: dict[str, _Integers] = {}
        self._dynamic: dict[str, list[str]] = {}
        self._written: set[str] = set()

    def convert(
        self, node: NodeProto, quantized: QuantizedWeight | None = None, projection: Projection | None = None
    ) -> None:
        """Adds a node, in the form that the plan gives it."""
        name, plan = node.output[0], self._plan
        if name in plan.moving:
            self.move(node, projection)
            return
        if name in plan.layers or (name in plan.sequences and node.input[0] in self._ranges):
            self.convert_layer(node, quantized)
        elif name in plan.sequences:
            self.convert_dynamic_layer(node, quantized)
        elif name in plan.rescaling:
            self.convert_operands(node)
        elif self._int8.is_symmetric and node.op_type == "Add" and self.graph.rank(name) == 4:
            # TensorRT fuses a residual sum into the int8 convolution before it only if the shortcut is int8 too.
            node.input[:] = [
                self._dequantize(self._integers[each]) if each in self._integers and each not in self._scales else each
                for each in node.input
            ]
        elif quantized:
            node.input[1] = self._weights.floats(weight_of(self.graph, node), output_axis(self.graph, node), quantized)
        if result := plan.results.get(name):
            # The clamps between the node and its result are left out.
            node.output[0] = self.fresh()
            self.nodes.append(node)
            self._offer(result, self._rounded(node.output[0], *self._ranges[result]))
        elif name not in self._written:
            self.nodes.append(node)

    def move(self, node: NodeProto, projection: Projection | None) -> None:
        names, source = list(node.output), self._integer(projection.source if projection else node.input[0])
        if projection:
            weight = self.add("DequantizeLinear", projection.weight, np.float32(1), np.int8(0))
            projected = self.add("Conv", self._dequantize(source), weight, strides=projection.strides)
            moved = [self.add("QuantizeLinear", projected, *source.grid)]
        else:
            moved = node.output[:] = [self.fresh() for _ in names]
            node.input[0] = source.name
            if node.op_type == "Pad":
                node.input[2:3] = [source.grid[1]]
            self.nodes.append(node)
        for name, integers in zip(names, moved, strict=True):
            self._offer(name, replace(source, name=integers))

    def convert_operands(self, node: NodeProto) -> None:
        """Each reader gets its own DequantizeLinear, which the runtime then fuses into it."""
        source = node.input[0]
        if node.op_type == "HardSigmoid":
            # A line, which the result's range then clamps.
            node.CopyFrom(self._line(source, *hard_sigmoid_line(node), node.output[0]))
        elif node.op_type == "Sigmoid" and source in self._scales:
            if self.graph.rank(source) == 4:
                self.nodes.append(self._line(source, 1, 0, self.fresh()))
                source = self.nodes[-1].output[0]
            node.input[0] = self._dequantize(self._rounded(source, -SIGMOID_REACH, SIGMOID_REACH))
        else:
            node.input[:] = [self._dequantize(self._widened(name, node)) for name in node.input]

    def _widened(self, name: str, reader: NodeProto) -> _Integers:
        """An operand. A gate for each channel is repeated along a row, or the kernel would start anew at each pixel."""
        integers = self._integer(name)
        match self.graph.shape(name), self.graph.shape(reader.output[0]):
            case (_, int(channels), 1, 1), (_, _, _, int(width)) if self._int8.tuned and reader.op_type == "Mul":
                if channels <= _MOST_CHANNELS_TO_WIDEN and width >= _SHORTEST_ROW:
                    return replace(integers, name=self.add("Tile", integers.name, np.array([1, 1, 1, width])))
        return integers

    def _line(self, name: str, slope: float, offset: float, result: str) -> NodeProto:
        """Of an image's true values, as a depthwise convolution, which is thrice as fast as an int8 Mul by channel."""
        shape, integers = self.graph.shape(name), self._integer(name)
        assert shape and isinstance(shape[1], int)
        slopes = (slope * self._scales.get(name, np.ones(shape[1]))).astype(np.float32)
        offsets = np.full(shape[1], offset, np.float32) if offset else None
        stored = self._weights.integers(slopes.reshape(-1, 1, 1, 1), 0, None, offsets, integers.scale, None, 0)
        return helper.make_node("Conv", [self._dequantize(integers), *stored], [result], group=shape[1])

    def convert_layer(self, node: NodeProto, quantized: QuantizedWeight | None) -> None:
        source, (weight, bias) = node.input[0], self._equalised(node)
        idle = self._idle_channels(node, weight.shape[1])
        if idle:
            # Their weights are zeros, so a copy of any channel will do, and Gather is faster than Pad.
            floats = self.add("Gather", self._floats(source), np.pad(np.arange(weight.shape[1]), (0, idle)), axis=1)
        if quantized and quantized.input:
            integers = self._narrow(floats if idle else source, quantized.input)
        else:
            integers = self._rounded(floats, *self._ranges[source]) if idle else self._integer(source)
        if source in self._drifts and bias is not None and not (quantized and quantized.input):
            bias = bias - mean_outputs(weight, self._drifts[source])
        means = None
        if source in self._means and source not in self._centred:
            means = self._means[source] / self._scales.get(source, np.float32(1))
        stored = self._weights.integers(
            weight, output_axis(self.graph, node), quantized, bias, integers.scale, means, idle
        )
        node.input[:] = [self._dequantize(integers), *stored]

    def convert_dynamic_layer(self, node: NodeProto, quantized: QuantizedWeight | None) -> None:
        """Makes a node the last of those that the runtime fuses into one kernel, which scales its input on each run.

        A transformer's activations have outliers that no calibrated range suits.
        """
        source, (weight, bias) = node.input[0], self._equalised(node)
        if quantized and quantized.input:
            source = self._dequantize(self._narrow(source, quantized.input))
        if source not in self._dynamic:
            self._dynamic[source] = [self.fresh() for _ in range(3)]
            self.write("DynamicQuantizeLinear", [self._floats(source)], self._dynamic[source])
        integers, scale, zero_point = self._dynamic[source]
        codes, scales, *_ = self._weights.codes(weight, 1, quantized)
        product = self.add("MatMulInteger", integers, codes, zero_point, np.zeros(len(weight), np.int8))
        operands = [self.add("Cast", product, to=TensorProto.FLOAT), self.add("Mul", scale, scales)]
        node.op_type = "Mul"
        if bias is not None:
            node.op_type, operands = "Add", [self.add("Mul", *operands), self.constant(bias)]
        node.input[:] = operands
        del node.attribute[:]

    def _idle_channels(self, node: NodeProto, channels: int) -> int:
        """The number of padding channels that a convolution's input gains, if it is the model's input or an image."""
        source = node.input[0]
        if node.op_type != "Conv" or attributes(node).get("group", 1) != 1:
            return 0
        if source in self._written or node.name in self._folded:
            return 0
        is_input = any(slot.name == source for slot in self.graph.inputs)
        return -channels % self._alignment if is_input or channels < self._alignment else 0

    def _equalised(self, node: NodeProto) -> tuple[Floats, Floats | None]:
        """A layer's weight and bias, for its equalised input and output."""
        weight, bias, source = weight_of(self.graph, node), bias_of(self.graph, node), node.input[0]
        spatial = [1] * (weight.ndim - 2)
        if source in self._centred:
            bias = mean_outputs(weight, self._means[source]) + (0 if bias is None else bias)
        if source in self._scales:
            columns = self._scales[source].reshape(-1, 1, weight.shape[1], *spatial)
            weight = (weight.reshape(len(columns), -1, *weight.shape[1:]) * columns).reshape(weight.shape)
        if (rows := self._scales.get(self._plan.results.get(node.output[0], ""))) is not None:
            weight, bias = weight / rows.reshape(-1, 1, *spatial), None if bias is None else bias / rows
        return weight, bias

    def _floats(self, name: str) -> str:
        """A float tensor, equalised if it is to be."""
        if name not in self._scales:
            return name
        centred = self.add("Sub", name, self._means[name]) if name in self._centred else name
        return self.add("Mul", centred, self._by_channel(name, np.reciprocal(self._scales[name])))

    def _by_channel(self, name: str, vector: Floats) -> Floats:
        """A vector, shaped to broadcast over a tensor."""
        if name in self._channels_last:
            return vector
        rank = self._ranks.get(name) or self.graph.rank(name)
        assert rank
        return vector.reshape(1, -1, *[1] * (rank - 2))

    def _integer(self, name: str) -> _Integers:
        if name not in self._integers:
            self._integers[name] = self._rounded(self._floats(name), *self._ranges[name])
        return self._integers[name]

    def _rounded(self, name: str, low: float, high: float) -> _Integers:
        if self._int8.is_symmetric:
            return self._quantize(name, float(np.float32(max(-low, high, 1e-6) / FULL_RANGE)), np.int8(0))
        scale = float(np.float32(max(high - low, 1e-6) / ACTIVATION_LEVELS))
        zero = round(-low / scale)
        return self._quantize(name, scale, np.int8(zero - 128) if self._int8.activations == "int8" else np.uint8(zero))

    def _narrow(self, name: str, grid: InputGrid) -> _Integers:
        """For this reader alone. No kernel takes fewer than eight bits, so the upper ones are left unused."""
        wide = self._quantize(name, grid.scale, np.uint8(grid.zero_point))
        return replace(wide, name=self.add("Clip", wide.name, "", np.uint8(2**grid.bits - 1)))

    def _quantize(self, name: str, scale: float, zero_point: np.int8 | np.uint8) -> _Integers:
        grid = self.constant(np.float32(scale)), self.constant(zero_point)
        return _Integers(self.add("QuantizeLinear", name, *grid), scale, grid)

    def _dequantize(self, integers: _Integers) -> str:
        return self.add("DequantizeLinear", integers.name, *integers.grid)

    def _offer(self, name: str, integers: _Integers) -> None:
        """Keeps a tensor's name alive for float readers. It is dropped later if there are none."""
        self._integers[name] = integers
        self._written.add(name)
        if name in self._scales:
            self.write("Mul", [self._dequantize(integers), self._by_channel(name, self._scales[name])], [name])
        else:
            self.write("DequantizeLinear", [integers.name, *integers.grid], [name])
