"""Accounts for a graph's weights and products: which can be int8, and why the others stay float."""

from collections.abc import Collection
from dataclasses import dataclass

from onnx import NodeProto

from automc.core import Int8Format
from automc.runtimes._layers import RECURRENT, marked_layer, module_of, weight_of, weight_operands
from automc.runtimes._onnx_graph import OnnxGraph, attributes, nested_nodes
from automc.runtimes.quantize._lowering import is_subpixel
from automc.runtimes.quantize._plan import has_int8_kernel
from automc.runtimes.quantize._stored import has_lstm_kernel

_KINDS = {
    "Conv": "convolution",
    "ConvTranspose": "transposed convolution",
    "Gather": "embedding table",
    "Gemm": "linear layer",
    "MatMul": "linear layer",
    **dict.fromkeys(RECURRENT, "recurrent layer"),
}
_PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", *RECURRENT)
_BYTES_WORTH_A_LINE = 16_000
_SMALL_CONSTANTS = "biases, normalisations and other small constants"


@dataclass(frozen=True)
class LayerShape:
    """A layer as its exported graph has it."""

    kind: str
    inputs: int
    outputs: int
    weights: int


def quantizable_layers(graph: OnnxGraph) -> dict[str, LayerShape]:
    """Every layer whose weights can be int8, by name, in the order in which they run."""
    layers: dict[str, LayerShape] = {}
    for node in _all_nodes(graph):
        name = marked_layer(node)
        # A recurrent module has a node for each of its layers; any other repeats only its calls.
        if name is None or (name in layers and node.op_type not in RECURRENT):
            continue
        weight = weight_of(graph, node)
        inputs, outputs = weight.shape[1] * attributes(node).get("group", 1), len(weight)
        if node.op_type == "Gather":
            inputs, outputs = weight.shape
        elif node.op_type in RECURRENT:
            inputs, outputs = weight.shape[2], weight.shape[1] * attributes(node)["hidden_size"]
        count = sum(graph.constants[node.input[place]].size for place in weight_operands(graph, node))
        if name in layers:
            inputs, count = layers[name].inputs, count + layers[name].weights
        layers[name] = LayerShape(_KINDS[node.op_type], inputs, outputs, count)
    return layers


def left_float(graph: OnnxGraph, layers: Collection[str], int8: Int8Format) -> dict[str, str]:
    """With `layers` in int8, every product and every constant that stays float, and the reason. Empty without any."""
    if not layers:
        return {}
    reasons, weights = {}, set[str]()
    for node in _all_nodes(graph):
        if name := marked_layer(node):
            weights.update(node.input[place] for place in weight_operands(graph, node))
            if name not in layers:
                reasons[name] = "space.exclude names it, or the policy keeps it in float"
            elif not _computes_in_int8(graph, node, int8):
                reasons[name] = f"its weights are stored in int8, but no int8 kernel runs such a {_KINDS[node.op_type]}"
        elif node.op_type in _PRODUCTS:
            name = f"{module_of(node)}.{node.op_type.lower()}".lstrip(".")
            if any(operand in graph.constants for operand in node.input[:2]):
                reasons[name] = f"automc has no int8 form for this {node.op_type} with a constant"
            elif node.op_type in ("MatMul", "Einsum", "Gemm"):
                reasons[name] = "it multiplies two activations, as attention does, and has no weight to quantize"
            else:
                reasons[name] = "its weight is computed from the input"
    small = 0
    for name, array in graph.constants.items():
        if name in weights or array.dtype.kind != "f":
            continue
        if array.nbytes >= _BYTES_WORTH_A_LINE and name in graph.origins and array.squeeze().ndim > 1:
            reasons.setdefault(graph.origins[name], f"its {_size(array.nbytes)} are not the weight of a layer")
        else:
            small += array.nbytes
    if small:
        reasons[_SMALL_CONSTANTS] = f"their {_size(small)} keep 32 bits, which they need"
    return reasons


def _all_nodes(graph: OnnxGraph) -> list[NodeProto]:
    return [inner for node in graph.nodes for inner in nested_nodes(node)]


def _computes_in_int8(graph: OnnxGraph, node: NodeProto, int8: Int8Format) -> bool:
    kernels = has_int8_kernel(graph, node), has_lstm_kernel(node, int8), is_subpixel(graph, node)
    return node.op_type == "Gather" or any(kernels)


def _size(size: int) -> str:
    return f"{size / 1000:,.0f} kB" if size >= 1000 else f"{size} bytes"
