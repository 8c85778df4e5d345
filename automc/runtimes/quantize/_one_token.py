"""Where only one token of a sequence is read, as by a transformer's classifier, the last layers compute only that."""

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from automc.runtimes._layers import is_affine
from automc.runtimes._onnx_graph import ATTENTION, Builder, OnnxGraph, attributes

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Erf", "Gelu", "Relu", "Sigmoid", "Tanh")


def skip_unread_tokens(graph: OnnxGraph) -> None:
    builder, readers = Builder(graph, "token"), graph.readers()
    # The token that each node needs of its operands, by the node's result.
    needs: dict[str, int] = {}
    narrowed: set[str] = set()
    for node in reversed(graph.nodes):
        name = node.output[0]
        asked = {needs.get(reader.output[0]) if name not in _read_whole(reader) else None for reader in readers[name]}
        shared = asked.pop() if len(asked) == 1 and name not in graph.output_names else None
        if (token := _token_read_by(graph, node)) is not None:
            needs[name] = token
        elif shared is not None and _is_tokenwise(graph, node):
            needs[name] = shared
            narrowed.add(name)

    for node in graph.nodes:
        if node.output[0] in narrowed:
            for at, name in enumerate(node.input[:1] if node.op_type == ATTENTION else node.input):
                if name not in narrowed and _has_tokens(graph, name):
                    node.input[at] = builder.add("Gather", name, np.array([needs[node.output[0]]]), axis=1)
                    _narrow_type(graph, node.input[at], name)
            _narrow_type(graph, node.output[0], node.output[0])
        elif node.output[0] in needs and node.input[0] in narrowed:
            node.input[1] = builder.constant(np.int64(0))
        builder.nodes.append(node)
    graph.set_nodes(builder.nodes)


def _read_whole(node: NodeProto) -> Sequence[str]:
    """One query still needs every key and value."""
    return node.input[1:] if node.op_type == ATTENTION else ()


def _narrow_type(graph: OnnxGraph, name: str, like: str) -> None:
    batch, _, width = graph.shape(like) or ()
    graph.set_shape(name, (batch, 1, width))


def _token_read_by(graph: OnnxGraph, node: NodeProto) -> int | None:
    if node.op_type != "Gather" or attributes(node).get("axis") != 1 or graph.rank(node.input[0]) != 3:
        return None
    index = graph.constants.get(node.input[1])
    return int(index) if index is not None and index.ndim == 0 else None


def _has_tokens(graph: OnnxGraph, name: str) -> bool:
    shape = graph.shape(name) or ()
    return len(shape) == 3 and shape[1] != 1


def _is_tokenwise(graph: OnnxGraph, node: NodeProto) -> bool:
    """Whether each token of its result depends only on the same token of its operands."""
    result = graph.shape(node.output[0])
    if len(node.output) != 1 or result is None or len(result) != 3 or not graph.is_float(node.output[0]):
        return False
    if node.op_type == ATTENTION:
        return node.input[0] not in _read_whole(node)
    if node.op_type == "MatMul":
        return is_affine(graph, node)
    if node.op_type == "LayerNormalization":
        return attributes(node).get("axis", -1) in (-1, 2)
    shapes = [graph.shape(name) for name in node.input]
    return node.op_type in _ELEMENTWISE and all(
        shape is not None and (len(shape) < 2 or shape[-2] == 1 or shape[:-1] == result[:-1]) for shape in shapes
    )
