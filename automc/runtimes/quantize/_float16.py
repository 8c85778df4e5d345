"""Puts layers in float16, with the operators after them that are safe in it, much as PyTorch's autocast does."""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto, TensorProto

from automc.runtimes._layers import marked_layer
from automc.runtimes._onnx_graph import Builder, OnnxGraph

# Powers, exponentials, quotients and sums along an axis are not among these, as they overflow.
_ON_ALL_OPERANDS = {
    *("Add", "Sub", "Mul", "MatMul", "Concat", "Clip", "PRelu", "Pad", "BatchNormalization", "LayerNormalization"),
    *("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf", "Gelu", "Softmax"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Transpose", "Flatten", "Identity", "DepthToSpace"),
}
# Their other operands are sizes and places.
_ON_FIRST_OPERAND = {"Reshape", "Slice", "Split", "Squeeze", "Unsqueeze", "Gather", "Resize"}
_LARGEST = np.finfo(np.float16).max


def in_float16(graph: OnnxGraph, layers: Collection[str]) -> OnnxGraph:
    """A copy whose inputs and outputs stay float32, as does any node with a constant that float16 cannot hold."""
    if not layers:
        return graph
    graph = graph.copy()
    writer = _Float16Writer(graph)
    for node in graph.nodes:
        writer.convert(node, marked_layer(node) in layers)
    graph.set_nodes(writer.nodes)
    return graph


class _Float16Writer(Builder):
    """Rewrites nodes in order. Each result is cast back under its own name, which is dropped if nothing reads it."""

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__(graph, "float16")
        self._results: dict[str, str] = {}
        self._casts: dict[str, str] = {}

    def convert(self, node: NodeProto, is_layer: bool) -> None:
        if node.op_type == "Shape":
            node.input[0] = self._results.get(node.input[0], node.input[0])
        operands = node.input[:1] if node.op_type in _ON_FIRST_OPERAND else list(node.input)
        constants = [self.graph.constants[name] for name in operands if name in self.graph.constants]
        fits = all(array.dtype != np.float32 or (np.abs(array) <= _LARGEST).all() for array in constants)
        if not (fits and (is_layer or self._follows(node, operands))):
            self.nodes.append(node)
            return
        node.input[: len(operands)] = [self._narrowed(name) if name else "" for name in operands]
        results = {name: self.fresh() for name in node.output}
        node.output[:] = results.values()
        self.nodes.append(node)
        self._results |= results
        for name, result in results.items():
            self.write("Cast", [result], [name], to=TensorProto.FLOAT)

    def _follows(self, node: NodeProto, operands: list[str]) -> bool:
        """Only if all that it computes on is float16 already, so that a mask or a float32 stream is never narrowed."""
        computed = {name for name in operands if name and name not in self.graph.constants}
        is_safe = node.op_type in _ON_FIRST_OPERAND or (node.op_type in _ON_ALL_OPERANDS and len(node.output) == 1)
        return is_safe and bool(computed) and computed <= self._results.keys()

    def _narrowed(self, name: str) -> str:
        if (array := self.graph.constants.get(name)) is not None:
            return self.constant(array.astype(np.float16)) if array.dtype == np.float32 else name
        if name not in self._results and name not in self._casts:
            self._casts[name] = self.add("Cast", name, to=TensorProto.FLOAT16)
        return self._results.get(name) or self._casts[name]
