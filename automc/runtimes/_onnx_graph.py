"""Small tools for reading and writing an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto

PACKING_OPSET = 18
"""The first with BitwiseAnd, which unpacks low-bit weights."""
_LAYER_MARK, _SEQUENCE_MARK = "layer:", "@sequence"


def mark_layer(node: NodeProto, layer: str, serial: int, over_sequence: bool = False) -> None:
    node.name = f"{_LAYER_MARK}{layer}#{serial}{_SEQUENCE_MARK * over_sequence}"


def is_over_sequence(node: NodeProto) -> bool:
    return node.op_type == "MatMul" and _SEQUENCE_MARK in node.name.rpartition("#")[2]


def marked_layer(node: NodeProto) -> str | None:
    """The PyTorch layer that a node computes. The mark survives the suffixes that fusions add to a name."""
    if node.op_type in ("Conv", "Gemm", "MatMul") and node.name.startswith(_LAYER_MARK):
        return node.name.removeprefix(_LAYER_MARK).rpartition("#")[0]
    return None


def opset_of(model: ModelProto) -> int:
    return next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def nested_nodes(node: NodeProto) -> Iterator[NodeProto]:
    """A node, and those in its branches and loop bodies, which may read the outer graph's tensors."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nested_nodes(inner)


def readers(graph: GraphProto) -> dict[str, list[NodeProto]]:
    found = defaultdict(list)
    for node in graph.node:
        for inner in nested_nodes(node):
            for name in inner.input:
                found[name].append(node)
    return found


def replace_nodes(graph: GraphProto, nodes: list[NodeProto]) -> None:
    """Makes `nodes` the graph, less whatever no output needs."""
    needed = {output.name for output in graph.output}
    live = []
    for node in reversed(nodes):
        if needed.intersection(node.output):
            live.append(node)
            needed.update(name for inner in nested_nodes(node) for name in inner.input if name)
    constants = [tensor for tensor in graph.initializer if tensor.name in needed]
    del graph.node[:], graph.initializer[:], graph.value_info[:]
    graph.node.extend(reversed(live))
    graph.initializer.extend(constants)


class Builder:
    """Collects new nodes for a graph. An operand is a tensor's name, or a numpy value, which becomes a constant."""

    def __init__(self, graph: GraphProto, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self._graph, self._names = graph, (f"{prefix}/{serial}" for serial in count())

    def add(self, operator: str, *operands: Any, **settings: Any) -> str:
        name = self.fresh()
        self.write(operator, operands, [name], **settings)
        return name

    def write(self, operator: str, operands: Sequence[Any], outputs: Sequence[str], **settings: Any) -> None:
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.nodes.append(onnx.helper.make_node(operator, inputs, outputs, **settings))

    def constant(self, array: Any) -> str:
        self._graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), self.fresh()))
        return self._graph.initializer[-1].name

    def fresh(self) -> str:
        return next(self._names)
