"""Rewrites a graph into the forms that onnx2torch converts, and that can then be pruned and run on any batch."""

from collections import Counter
from math import prod
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator
from torch import nn

from automc.core import SLICE_END
from automc.models.onnx_files import _operators

_NEWEST_OPSET = 17
"""That which onnx2torch knows. Later ones mostly add types; what they changed besides is undone here."""


def lower(model: ModelProto, fixed_batch: int | None) -> tuple[ModelProto, dict[str, nn.Module]]:
    """The new graph, and the modules to put in place of some nodes' own once it is converted."""
    graph = _Graph(model)
    for node in graph.model.graph.node:
        if node.domain:
            continue
        if node.op_type == "MatMul":
            graph.as_linear(node)
        elif node.op_type == "Reshape":
            graph.free_reshape(node, fixed_batch)
        elif node.op_type == "Shape" and node.attribute:
            start, end = _pop_attribute(node, "start", 0), _pop_attribute(node, "end", None)
            graph.replacements[node.name] = _operators.SomeSizes(start, end)
        elif node.op_type in ("Slice", "Squeeze"):
            graph.free_selection(node)
        elif node.op_type == "Expand":
            graph.free_expand(node)
        elif node.op_type == "Concat" and fixed_batch == 1:
            graph.free_concat(node)
        elif node.op_type == "Split":
            graph.plain_split(node)
        elif node.op_type == "Gelu":
            graph.replacements[node.name] = nn.GELU(_pop_attribute(node, "approximate", b"none").decode())
            node.op_type = "Relu"
        elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
            graph.axes_as_attribute(node)
    return graph.finish(), graph.replacements


class _Graph:
    """A graph that is being lowered, with its constants folded and its shapes inferred."""

    def __init__(self, model: ModelProto) -> None:
        self.replacements: dict[str, nn.Module] = {}
        self._constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
        self._fold_constants(model)
        self.model = shape_inference.infer_shapes(model, data_prop=True)
        graph = self.model.graph
        self._shapes = {
            value.name: [size.dim_value for size in value.type.tensor_type.shape.dim]
            for value in (*graph.input, *graph.value_info, *graph.output)
        }
        self._uses = Counter(
            [name for node in graph.node for name in node.input] + [each.name for each in graph.output]
        )
        self._reader = {name: node for node in graph.node for name in node.input}

    def _fold_constants(self, model: ModelProto) -> None:
        """Folds constants, since the converter takes a layer's weights only from initializers."""
        opsets, kept = {each.domain: each.version for each in model.opset_import}, []
        for node in model.graph.node:
            given = [name for name in node.input if name]
            if (
                node.domain
                or node.op_type in ("If", "Loop", "Scan")
                or "Random" in node.op_type
                or not set(given) <= self._constants.keys()
            ):
                kept.append(node)
                continue
            values: Any = ReferenceEvaluator(node, opsets=opsets).run(
                None, {name: self._constants[name] for name in given}
            )
            for name, value in zip(node.output, values, strict=True):
                self._add_constant(model, name, np.asarray(value))
        _set_nodes(model, kept)

    def _add_constant(self, model: ModelProto, name: str, value: np.ndarray) -> str:
        self._constants[name] = value
        model.graph.initializer.append(numpy_helper.from_array(value, name))
        return name

    def as_linear(self, node: NodeProto) -> None:
        """A Gemm becomes an `nn.Linear`, which takes inputs of any rank. The sum that follows is its bias."""
        weight = self._constants.get(node.input[1])
        if weight is None or weight.ndim != 2:
            return
        node.op_type = "Gemm"
        reader = self._reader.get(node.output[0])
        if reader is None or reader.op_type != "Add" or self._uses[node.output[0]] != 1:
            return
        (bias,) = set(reader.input) - {node.output[0]}
        if bias in self._constants and self._constants[bias].shape == weight.shape[1:]:
            node.input.append(bias)
            node.output[0] = reader.output[0]
            del reader.output[:]

    def free_reshape(self, node: NodeProto, fixed_batch: int | None) -> None:
        """A constant shape would fix the batch size, and the width of the layer before."""
        _pop_attribute(node, "allowzero", 0)  # It matters only for empty tensors.
        if node.input[1] not in self._constants:
            self.replacements[node.name] = _operators.Reshape()
            return
        shape, source = self._constants[node.input[1]].tolist(), self._shapes.get(node.input[0])
        # Inference loses track after some shape arithmetic. The result is checked against the file.
        source_batch = source[0] if source and source[0] else fixed_batch
        if source and len(shape) == 2 and shape[1] == prod(source[1:]) > 0:
            shape = [0, -1]
        elif shape and shape[0] == source_batch == fixed_batch:
            shape[0] = 0
        elif fixed_batch and shape and -1 not in shape:
            shape[0] = -1
        node.input[1] = self._add_constant(self.model, f"{node.name}/shape", np.array(shape, np.int64))
        self.replacements[node.name] = _operators.Reshape(shape)

    def free_expand(self, node: NodeProto) -> None:
        if node.input[1] not in self._constants:
            self.replacements[node.name] = _operators.Expand()

    def free_selection(self, node: NodeProto) -> None:
        if len(node.input) < 2 or not set(node.input[1:]) <= self._constants.keys():
            return
        operands = [self._constants[name].reshape(-1).tolist() for name in node.input[1:]]
        if node.op_type == "Squeeze":
            self.replacements[node.name] = _operators.Squeeze(operands[0])
            return
        starts, ends, *optional = operands
        axes = optional[0] if optional else range(len(starts))
        steps = optional[1] if optional[1:] else [1] * len(starts)
        if min(steps) > 0:
            ends = [None if end >= SLICE_END else end for end in ends]
            self.replacements[node.name] = _operators.Slice(
                dict(zip(axes, map(slice, starts, ends, steps), strict=True))
            )

    def free_concat(self, node: NodeProto) -> None:
        constants = [self._constants[name] for name in node.input if name in self._constants]
        axis = helper.get_node_attr_value(node, "axis")
        if constants and axis % constants[0].ndim and all(len(each) == 1 for each in constants):
            live = next(at for at, name in enumerate(node.input) if name not in self._constants)
            self.replacements[node.name] = _operators.ConcatOverBatch(axis, live)

    def plain_split(self, node: NodeProto) -> None:
        """Equal parts need no sizes, and then stay equal when they are pruned."""
        _pop_attribute(node, "num_outputs", None)
        if len(node.input) > 1 and node.input[1] in self._constants and len(set(self._constants[node.input[1]])) == 1:
            del node.input[1]
        if len(node.input) == 1 and not any(each.name == "split" for each in node.attribute):
            axis = next((each.i for each in node.attribute if each.name == "axis"), 0)
            self.replacements[node.name] = _operators.Chunk(len(node.output), axis)

    def axes_as_attribute(self, node: NodeProto) -> None:
        _pop_attribute(node, "noop_with_empty_axes", 0)
        if len(node.input) > 1 and node.input[1] in self._constants:
            node.attribute.append(helper.make_attribute("axes", self._constants[node.input.pop()].tolist()))

    def finish(self) -> ModelProto:
        graph = self.model.graph
        nodes = [node for node in graph.node if node.output]
        # The converter loses an output that is one of several of its node's.
        for at, output in enumerate(graph.output):
            nodes.append(helper.make_node("Identity", [output.name], [f"{output.name}/output_{at}"], f"output_{at}"))
            graph.value_info.append(output)
            output.name = nodes[-1].output[0]
        _set_nodes(self.model, nodes)
        for opset in self.model.opset_import:
            if opset.domain in ("", "ai.onnx"):
                opset.version = min(opset.version, _NEWEST_OPSET)
        return self.model


def _set_nodes(model: ModelProto, nodes: list[NodeProto]) -> None:
    copies = [NodeProto.FromString(node.SerializeToString()) for node in nodes]
    del model.graph.node[:]
    model.graph.node.extend(copies)


def _pop_attribute(node: NodeProto, name: str, default: Any) -> Any:
    for attribute in node.attribute:
        if attribute.name == name:
            value = helper.get_attribute_value(attribute)
            node.attribute.remove(attribute)
            return value
    return default
