"""Decides which nodes of a float graph run in int8, so that tensors stay integers from one layer to the next."""

from collections.abc import Collection, Container
from dataclasses import dataclass, field

from onnx import NodeProto

from automc.core import Int8Format
from automc.runtimes._layers import is_affine, marked_layer
from automc.runtimes._onnx_graph import OnnxGraph, attributes, operands_of

GATES = ("Sigmoid", "HardSigmoid")
# These have int8 kernels, and give their result a scale of its own.
_RESCALING = {"Add", "Mul", "Concat", "GlobalAveragePool", "AveragePool", "LeakyRelu", *GATES}
# After the last layers these decode boxes and the like, where pixels and probabilities cannot share 256 steps.
_ARITHMETIC = {"Add", "Mul", "Concat", *GATES}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "Elu", "Selu", "Softplus"}
# These only move values, so they can move integers.
_MOVING = {"Reshape", "Flatten", "Transpose", "Slice", "Split", "Squeeze", "Unsqueeze", "Identity", "DepthToSpace"}


@dataclass
class Int8Plan:
    """What becomes of each node, which is known by the name of its first output."""

    layers: set[str] = field(default_factory=set)
    """The convolutions and matrix products that read calibrated integers."""
    sequences: set[str] = field(default_factory=set)
    """The linear layers over sequences, which read and write floats but multiply in int8."""
    rescaling: set[str] = field(default_factory=set)
    moving: set[str] = field(default_factory=set)
    results: dict[str, str] = field(default_factory=dict)
    """The tensor that a node writes as integers: its output, or that of the clamp which its range makes needless."""
    integers: set[str] = field(default_factory=set)
    """The tensors that exist in int8."""
    calibrated: set[str] = field(default_factory=set)
    """Those among them that have a range of their own."""


def has_int8_kernel(graph: OnnxGraph, node: NodeProto) -> bool:
    return is_affine(graph, node) and node.op_type != "ConvTranspose"


def hard_sigmoid_line(node: NodeProto) -> tuple[float, float]:
    """A HardSigmoid's slope, and its value at zero."""
    return attributes(node).get("alpha", 0.2), attributes(node).get("beta", 0.5)


def plan_int8(
    graph: OnnxGraph, layers: Collection[str], int8: Int8Format, known: Container[str] | None = None
) -> Int8Plan:
    """Decides which nodes run in int8.

    With `known`, the tensors whose ranges were calibrated, a node that may stay float does if it lacks one.
    """
    plan, outputs, readers, writers = Int8Plan(), set(graph.output_names), graph.readers(), graph.writers()
    for node in graph.nodes:
        if marked_layer(node) in layers and has_int8_kernel(graph, node):
            kind = plan.sequences if _is_over_sequence(graph, node, writers) else plan.layers
            kind.add(node.output[0])
    plan.integers = {node.input[0] for node in graph.nodes if node.output[0] in plan.layers}
    if int8.is_symmetric:
        # TensorRT fuses each layer with what follows it, up to the next layer's QuantizeLinear.
        plan.calibrated = set(plan.integers)
        return plan

    def after_clamp(name: str) -> str:
        while len(readers[name]) == 1 and name not in outputs and _clamps_at_zero(graph, readers[name][0]):
            name = readers[name][0].output[0]
        return name

    # An operation is worth doing in integers only on the way to an int8 layer.
    wanted: set[str] = set()
    for node in reversed(graph.nodes):
        relays = node.op_type in ("Relu", "Clip") or _rescales(graph, node) or _only_moves(graph, node)
        if node.output[0] in plan.layers:
            wanted.add(node.input[0])
        elif relays and wanted.intersection(node.output):
            wanted.update(node.input)

    before_a_layer, moved = _before_a_layer(graph), set[str]()
    for node in graph.nodes:
        name, result = node.output[0], after_clamp(node.output[0])
        has_range = known is None or result in known
        if name in plan.layers:
            # A matrix product can write floats, unless the runtime first fuses it with a float activation.
            activated = any(reader.op_type in _ACTIVATIONS for reader in readers[name])
            if node.op_type == "Conv" or (has_range and (name in wanted or activated)):
                plan.results[name] = result
        elif _rescales(graph, node) and plan.integers.issuperset(node.input):
            if has_range and name not in outputs and (name in before_a_layer or node.op_type not in _ARITHMETIC):
                plan.rescaling.add(name)
                plan.results[name] = result
        elif _only_moves(graph, node) and node.input[0] in plan.integers and wanted.intersection(node.output):
            plan.moving.add(name)
            moved.update(node.output)
            plan.integers.update(node.output)
        if name in plan.results:
            plan.integers.add(result)
    plan.calibrated = plan.integers - moved
    return plan


def _is_over_sequence(graph: OnnxGraph, node: NodeProto, writers: dict[str, NodeProto]) -> bool:
    """A sequence may have been flattened into rows first."""
    source = node.input[0]
    if node.op_type == "Conv":
        return False
    if node.op_type == "MatMul" and graph.rank(source) != 2:
        return True
    if source not in writers or writers[source].op_type != "Reshape":
        return False
    before, after = graph.shape(writers[source].input[0]), graph.shape(source)
    return bool(before and after and len(before) > 2 and before[0] != after[0] and before[-1] == after[-1])


def _is_zero(graph: OnnxGraph, name: str) -> bool:
    return name in graph.constants and not graph.constants[name].any()


def _clamps_at_zero(graph: OnnxGraph, node: NodeProto) -> bool:
    if node.op_type != "Clip":
        return node.op_type == "Relu"
    return all(bound in graph.constants for bound in node.input[1:] if bound) and _is_zero(graph, node.input[1])


def _only_moves(graph: OnnxGraph, node: NodeProto) -> bool:
    if node.op_type == "Pad":
        return all(_is_zero(graph, fill) for fill in node.input[2:3] if fill)
    if node.op_type == "MaxPool":
        return len(node.output) == 1
    if node.op_type == "Resize":
        return attributes(node).get("mode", b"nearest") == b"nearest"
    return node.op_type in _MOVING


def _before_a_layer(graph: OnnxGraph) -> set[str]:
    """The tensors whose values reach a layer."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        if node.op_type in _LAYERS or (node.op_type != "Shape" and found.intersection(node.output)):
            found.update(operands_of(node))
    return found


def _rescales(graph: OnnxGraph, node: NodeProto) -> bool:
    if node.op_type not in _RESCALING:
        return False
    # Beside a matrix product, a sum of vectors takes no time, and in float a residual stream gathers no rounding.
    if node.op_type == "Add" and graph.rank(node.output[0]) == 2:
        return False
    if node.op_type == "HardSigmoid":
        # It is written as a depthwise convolution.
        shape = graph.shape(node.input[0]) or ()
        return len(shape) == 4 and isinstance(shape[1], int)
    return node.op_type != "AveragePool" or set(attributes(node).get("dilations", [1])) == {1}
