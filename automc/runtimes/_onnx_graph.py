"""Small tools for reading and tidying an ONNX graph."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, NodeProto

OPSET = 18
_LAYER_MARK = "layer:"


def mark_layer(node: NodeProto, layer: str, serial: int) -> None:
    node.name = f"{_LAYER_MARK}{layer}#{serial}"


def marked_layer(node: NodeProto) -> str | None:
    """The PyTorch layer that a node computes. The mark survives the suffixes that fusions add to a name."""
    if node.op_type in ("Conv", "Gemm", "MatMul") and node.name.startswith(_LAYER_MARK):
        return node.name.removeprefix(_LAYER_MARK).rpartition("#")[0]
    return None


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


def rename(node: NodeProto, names: Mapping[str, str]) -> None:
    for inner in nested_nodes(node):
        inner.input[:] = [names.get(name, name) for name in inner.input]


def serialise(model: ModelProto) -> bytes:
    """The file that ships. Inner names are shortened: in a small model they outweigh a layer."""
    shipped = ModelProto()
    shipped.CopyFrom(model)
    graph = shipped.graph
    public = {value.name for value in (*graph.input, *graph.output)} | {""}
    inner = [tensor.name for tensor in graph.initializer] + [name for node in graph.node for name in node.output]
    names = {name: f"_{serial:x}" for name, serial in zip(inner, count()) if name not in public}
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        rename(node, names)
        node.output[:] = [names.get(name, name) for name in node.output]
        node.ClearField("name")
        node.ClearField("doc_string")
    del graph.value_info[:]
    return shipped.SerializeToString()
