"""The nodes of a graph that hold weights, and the names of the PyTorch layers that they compute."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from automc.runtimes._onnx_graph import OnnxGraph, attributes

RECURRENT = ("LSTM", "GRU", "RNN")

_MARK = "layer:"


def mark_layer(node: NodeProto, layer: str) -> None:
    node.name = f"{_MARK}{layer}#{node.output[0]}"


def marked_layer(node: NodeProto) -> str | None:
    """The PyTorch layer that a node computes."""
    return node.name.removeprefix(_MARK).partition("#")[0] if node.name.startswith(_MARK) else None


def module_of(node: NodeProto) -> str:
    """The module that made a node, from a name such as `/model/body/body.0/attn/MatMul`. Empty if it is unknown."""
    path: list[str] = []
    for step in node.name.split("/")[2:-1]:
        # An item of a container repeats the container's name.
        if path and step.startswith(f"{path[-1]}."):
            path.pop()
        path.append(step)
    return ".".join(path)


def weight_operands(graph: OnnxGraph, node: NodeProto) -> list[int]:
    """The places, among a node's inputs, of the constant float weights that it multiplies by or looks up."""
    is_look_up = node.op_type == "Gather" and not attributes(node).get("axis") and graph.rank(node.input[0]) == 2
    if node.op_type in RECURRENT:
        places = [1, 2]
    elif is_look_up or (node.op_type == "MatMul" and node.input[0] in graph.constants):
        places = [0]
    elif node.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        places = [1]
    else:
        return []
    weights = [graph.constants.get(node.input[place]) for place in places]
    if all(weight is not None and weight.dtype == np.float32 and weight.ndim > 1 and weight.size for weight in weights):
        return places
    return []


def output_axis(graph: OnnxGraph, node: NodeProto) -> int:
    """The axis of a node's weight that has a place for each output, or for each row of a table."""
    if node.op_type in ("Conv", "Gather") or attributes(node).get("transB"):
        return 0
    if node.op_type != "MatMul":
        return 1
    if node.input[0] in graph.constants:
        return graph.constants[node.input[0]].ndim - 2
    return graph.constants[node.input[1]].ndim - 1


def weight_of(graph: OnnxGraph, node: NodeProto) -> NDArray[Any]:
    """A view of a node's first weight, with its outputs first."""
    return np.moveaxis(graph.constants[node.input[weight_operands(graph, node)[0]]], output_axis(graph, node), 0)


def bias_of(graph: OnnxGraph, node: NodeProto) -> NDArray[Any] | None:
    return graph.constants[node.input[2]] if any(node.input[2:]) else None


def is_affine(graph: OnnxGraph, node: NodeProto) -> bool:
    """Whether a node is a convolution or a matrix product with a constant weight, and a constant bias or none."""
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul") or weight_operands(graph, node) != [1]:
        return False
    settings, weight = attributes(node), weight_of(graph, node)
    if node.op_type == "ConvTranspose" and settings.get("group", 1) != 1:
        return False
    if node.op_type == "MatMul" and weight.ndim != 2:
        return False
    if settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1:
        return False
    return all(name in graph.constants and graph.shape(name) == (len(weight),) for name in node.input[2:] if name)
