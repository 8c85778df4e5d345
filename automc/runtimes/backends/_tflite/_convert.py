"""Walks an ONNX graph, and hands each node to its translation.

A quantized tensor stays int8 through its DequantizeLinear. A node whose result is rounded at once then runs in int8
if LiteRT has the kernel, and any other turns its operands into floats.
"""

from collections.abc import Iterable

import numpy as np
from onnx import NodeProto

from automc.runtimes._onnx_graph import OnnxGraph, attributes, operands_of
from automc.runtimes.backends._tflite._arithmetic import ARITHMETIC
from automc.runtimes.backends._tflite._graph import Graph, Grid, Value, as_int8
from automc.runtimes.backends._tflite._layers import LAYERS
from automc.runtimes.backends._tflite._moving import MOVING
from automc.runtimes.backends._tflite._samples import blank_inputs, sample_tensors
from automc.runtimes.backends._tflite._simplify import simplify
from automc.runtimes.backends._tflite._statistics import STATISTICS
from automc.runtimes.backends._tflite._step import Levels, Step, unsupported
from automc.runtimes.backends._tflite._windows import WINDOWS

_TRANSLATIONS = ARITHMETIC | LAYERS | MOVING | STATISTICS | WINDOWS
_ROUNDING = {"QuantizeLinear", "DequantizeLinear"}
_TAKING_INTEGERS = {*MOVING, "MaxPool", "Resize"}


def convert(model: OnnxGraph, batch_size: int) -> bytes:
    """The file's inputs and outputs are float, and laid out as in `model`, which is used up."""
    simplify(model)
    inputs = blank_inputs(model, batch_size)
    nodes = _varying(model, inputs)
    if missing := {node.op_type for node in nodes} - _TRANSLATIONS.keys() - _ROUNDING:
        raise unsupported(", ".join(sorted(missing)))
    walk = _Walk(model, inputs)
    for node in nodes:
        walk.translate(node)
    return walk.finish(model.output_names)


def _varying(model: OnnxGraph, inputs: Iterable[str]) -> list[NodeProto]:
    """The nodes that depend on the inputs' values. With fixed shapes, all others are constants."""
    names, nodes = set(inputs), []
    for node in model.nodes:
        if node.op_type not in ("Shape", "Size") and names.intersection(operands_of(node)):
            names.update(filter(None, node.output))
            nodes.append(node)
    return nodes


class _Walk:
    """Translates nodes in order, and knows the LiteRT tensor of each ONNX one."""

    def __init__(self, model: OnnxGraph, inputs: dict[str, np.ndarray]) -> None:
        self._graph, self._samples, self._readers = Graph(), sample_tensors(model, inputs), model.readers()
        self._outputs = set(model.output_names)
        self._restoring = {node.output[0]: node for node in model.nodes if node.op_type == "DequantizeLinear"}
        self._inputs = {name: self._graph.file.tensor(array.shape, np.float32) for name, array in inputs.items()}
        self._values = {name: Value(index, inputs[name].shape) for name, index in self._inputs.items()}

    def translate(self, node: NodeProto) -> None:
        if node.op_type in _ROUNDING:
            self._values[node.output[0]] = self._rounded(node)
            return
        is_float = all(self._samples[name].dtype == np.float32 for name in node.input if name in self._values)
        if not is_float and node.op_type not in _TAKING_INTEGERS:
            raise unsupported(node.op_type, "on integers")
        outputs, after = list(filter(None, node.output)), self._readers[node.output[0]]
        rounded = [reader.op_type for reader in after] == ["QuantizeLinear"] and outputs[0] not in self._outputs
        step = Step(
            node.op_type,
            [self._values.get(name, self._samples.get(name)) for name in node.input],
            attributes(node),
            [self._samples[name].shape for name in outputs],
            self._grid(after[0]) if rounded else None,
            self._levels(node.input[1]) if node.op_type in LAYERS else None,
        )
        results = _TRANSLATIONS[node.op_type](self._graph, step)
        self._values.update(zip(outputs, results if isinstance(results, list) else [results], strict=True))

    def finish(self, outputs: list[str]) -> bytes:
        graph = self._graph
        if odd := [name for name in outputs if self._samples[name].dtype != np.float32]:
            raise unsupported(f"the output {odd[0]},", "which is not float32")
        values = [graph.floats(graph.operand(self._values.get(name, self._samples[name]), False)) for name in outputs]
        return graph.file.finish(self._inputs, {name: each.index for name, each in zip(outputs, values, strict=True)})

    def _rounded(self, node: NodeProto) -> Value:
        source, grid = self._values[node.input[0]], self._grid(node)
        if node.op_type == "DequantizeLinear" and source.grid != grid:
            raise unsupported(node.op_type, "with another scale than its QuantizeLinear")
        return self._graph.on_grid(source, grid)

    def _grid(self, node: NodeProto) -> Grid:
        scale, zero = (self._samples.get(name, np.zeros((), np.uint8)) for name in [*node.input, ""][1:3])
        if scale.size != 1 or zero.dtype not in (np.uint8, np.int8) or self._values.keys() & set(node.input[1:]):
            raise unsupported(node.op_type, "of activations, unless to eight bits with one fixed scale")
        return Grid(float(scale.item()), as_int8(zero))

    def _levels(self, name: str) -> Levels | None:
        if name not in self._restoring or name in self._values:
            return None
        node = self._restoring[name]
        values, scales, *zeros = (self._samples[each] for each in node.input if each)
        if values.dtype != np.int8 or scales.ndim > 1 or any(each.any() for each in zeros):
            return None
        return Levels(values, scales, attributes(node).get("axis", 1) % values.ndim)
