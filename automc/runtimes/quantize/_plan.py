"""Decides which nodes of a float graph run in int8, so that tensors stay integers from one layer to the next."""

from collections.abc import Collection
from dataclasses import dataclass, field

from onnx import GraphProto, NodeProto, numpy_helper

from automc.runtimes._onnx_graph import attributes, is_over_sequence, marked_layer, nested_nodes, readers

# These have int8 kernels, and give their result a scale of its own.
_RESCALING = {"Add", "Mul", "Concat", "GlobalAveragePool", "AveragePool", "Sigmoid", "LeakyRelu"}
# After the last layers these decode boxes and the like, where pixels and probabilities cannot share 256 steps.
_ARITHMETIC = {"Add", "Mul", "Concat", "Sigmoid"}
_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}
_ACTIVATIONS = {"Relu", "Clip", "LeakyRelu", "Sigmoid", "Tanh", "HardSigmoid", "Elu", "Selu", "Softplus"}
# These only move values, so they can move integers.
_MOVING = {"MaxPool", "Reshape", "Flatten", "Transpose", "Slice", "Squeeze", "Unsqueeze", "Identity", "Pad"}


@dataclass
class Int8Plan:
    """Nodes are known by the name of their first output."""

    layers: set[str] = field(default_factory=set)
    dynamic: set[str] = field(default_factory=set)
    rescaling: set[str] = field(default_factory=set)
    moving: set[str] = field(default_factory=set)
    results: dict[str, str] = field(default_factory=dict)
    """The tensor that a node writes as integers: its output, or that of the clamp which its range makes needless."""
    calibrated: set[str] = field(default_factory=set)
    """The tensors whose range must be measured."""


def plan_int8(graph: GraphProto, layers: Collection[str]) -> Int8Plan:
    constants = {tensor.name: tensor for tensor in graph.initializer}
    outputs = {output.name for output in graph.output}
    readers_of = readers(graph)

    def is_int8_layer(node: NodeProto) -> bool:
        return is_asked_for(node) and not is_over_sequence(node)

    def is_asked_for(node: NodeProto) -> bool:
        return marked_layer(node) in layers and all(name in constants for name in node.input[1:] if name)

    def is_zero(name: str) -> bool:
        return name in constants and not numpy_helper.to_array(constants[name]).any()

    def only_moves(node: NodeProto) -> bool:
        pads_otherwise = node.op_type == "Pad" and any(name and not is_zero(name) for name in node.input[2:3])
        return node.op_type in _MOVING and len(node.output) == 1 and not pads_otherwise

    def after_clamp(name: str) -> str:
        while len(readers_of[name]) == 1 and name not in outputs:
            (node,) = readers_of[name]
            constant_clip = node.op_type == "Clip" and all(bound in constants for bound in node.input[1:] if bound)
            if node.op_type != "Relu" and not (constant_clip and is_zero(node.input[1])):
                break
            name = node.output[0]
        return name

    # An operation is worth doing in integers only on the way to an int8 layer.
    wanted: set[str] = set()
    for node in reversed(graph.node):
        relays = node.op_type in (*_RESCALING, "Relu", "Clip") or only_moves(node)
        if is_int8_layer(node):
            wanted.add(node.input[0])
        elif relays and node.output[0] in wanted:
            wanted.update(node.input)

    plan, before_a_layer = Int8Plan(), _before_a_layer(graph)
    integers = {node.input[0] for node in graph.node if is_int8_layer(node)}
    for node in graph.node:
        name = node.output[0]
        if is_int8_layer(node):
            plan.layers.add(name)
            # A matrix product can write floats, unless the runtime first fuses it with a float activation.
            activated = any(reader.op_type in _ACTIVATIONS for reader in readers_of[name])
            if node.op_type == "Conv" or name in wanted or activated:
                plan.results[name] = after_clamp(name)
        elif is_asked_for(node):
            plan.dynamic.add(name)
        elif node.op_type in _RESCALING and integers.issuperset(node.input) and _has_kernel(node):
            if name not in outputs and (name in before_a_layer or node.op_type not in _ARITHMETIC):
                plan.rescaling.add(name)
                plan.results[name] = after_clamp(name)
        elif only_moves(node) and node.input[0] in integers and name in wanted:
            plan.moving.add(name)
            integers.add(name)
        if name in plan.results:
            integers.add(plan.results[name])
    plan.calibrated = integers - plan.moving
    return plan


def _before_a_layer(graph: GraphProto) -> set[str]:
    """The tensors whose values reach a layer."""
    found: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in _LAYERS or (node.op_type != "Shape" and found.intersection(node.output)):
            found.update(name for inner in nested_nodes(node) for name in inner.input if name)
    return found


def _has_kernel(node: NodeProto) -> bool:
    return node.op_type != "AveragePool" or set(attributes(node).get("dilations", [1])) == {1}
