"""Turns a PyTorch model into a plain float ONNX graph, with each layer's node marked."""

import io
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import onnxruntime as ort
import torch
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from automc.core import Form
from automc.models import answer, forward, output_names
from automc.runtimes._onnx_graph import attributes, mark_layer, replace_nodes
from automc.runtimes._session import open_session, session_options

ONNX_SIZE_LIMIT = 2**31 - 1
_USUAL = Form()


class _Flat(nn.Module):
    """ONNX has lists of tensors where a model may have nests."""

    def __init__(self, model: nn.Module, example: Any, features: Iterable[str] | None) -> None:
        super().__init__()
        self.model, self._features = model, None if features is None else tuple(features)
        self._nesting = tree_flatten(example)[1]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tree_unflatten(tensors, self._nesting)
        if self._features is None:
            return tuple(answer(self.model, inputs))
        return tuple(forward(self.model, inputs, self._features))


def export_float(
    model: nn.Module, example: Any, form: Form = _USUAL, features: Iterable[str] | None = None
) -> ModelProto:
    """`model` must be in evaluation mode. Batch normalisation and constants come out folded.

    With `features`, even none, the graph gives what training compares, in place of the answer that ships.
    """
    flat, tensors = _Flat(model, example, features).eval(), tuple(tree_leaves(example))
    over_sequence: set[str] = set()
    with torch.no_grad(), ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, nn.Linear):
                hooks.enter_context(module.register_forward_hook(partial(_note_sequence, over_sequence, name)))
        count = len(flat(*tensors))
    outputs = (output_names(model) if features is None else None) or _names("output", count)
    by_name = isinstance(example, Mapping) and all(isinstance(each, Tensor) for each in example.values())
    inputs = list(example) if by_name else _names("input", len(tensors))
    axes = {name: {0: "batch"} if form.free_batch else {} for name in inputs + outputs}
    for place, axis in form.free_axes:
        axes[inputs[place]][axis] = f"{inputs[place]}_axis_{axis}"
    if "attention_mask" in inputs:
        for name in inputs:
            axes[name] |= {1: "sequence"} if example[name].shape == example["attention_mask"].shape else {}
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            flat,
            tensors,
            file,  # type: ignore[arg-type]
            input_names=inputs,
            output_names=outputs,
            dynamic_axes=axes,
            opset_version=form.opset,
            do_constant_folding=False,  # Folding here would lose the weights' names.
            dynamo=False,  # Several times faster, and every trial exports.
        )
    exported = onnx.load_from_string(file.getvalue())
    _mark_layers(exported.graph, over_sequence)
    _drop_added_zeros(exported.graph)
    exported = _fold(exported)
    _pool_instead_of_reducing(exported)
    return exported


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _note_sequence(found: set[str], name: str, _module: nn.Module, _inputs: Any, output: Tensor) -> None:
    if output.ndim > 2:
        found.add(name)


def _mark_layers(graph: GraphProto, over_sequence: set[str]) -> None:
    owners = {
        name: name.removeprefix("model.").removesuffix(".weight")
        for name in [tensor.name for tensor in graph.initializer] + [node.output[0] for node in graph.node]
        if name.startswith("model.") and name.endswith(".weight")
    }
    for serial, node in enumerate(graph.node):
        if node.op_type == "Transpose" and node.input[0] in owners:
            owners[node.output[0]] = owners[node.input[0]]
        elif node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in owners:
            mark_layer(node, owners[node.input[1]], serial, owners[node.input[1]] in over_sequence)


def _drop_added_zeros(graph: GraphProto) -> None:
    """Removes what is left of a removed block: `x + zeros_like(x)`."""
    zeros_like: dict[str, str] = {}
    shape_of = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Shape" and not node.attribute}
    for node in graph.node:
        if node.op_type == "ConstantOfShape" and node.input[0] in shape_of:
            if not numpy_helper.to_array(attributes(node)["value"]).any():
                zeros_like[node.output[0]] = shape_of[node.input[0]]
        elif node.op_type == "Add" and (zeros := set(node.input) & zeros_like.keys()) and len(zeros) == 1:
            node.CopyFrom(helper.make_node("Identity", [name for name in node.input if name not in zeros], node.output))
    replace_nodes(graph, list(graph.node))


def _fold(model: ModelProto) -> ModelProto:
    """ONNX Runtime's basic level writes only standard operators."""
    options = session_options(threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        # These make new nodes, which would lack a layer's mark, or hide that it runs over a sequence.
        fusions = ["MatMul_BatchNormalization_Fusion", "MatMulAddFusion"]
        open_session(model.SerializeToString(), options, disabled_optimizers=fusions)
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]
    folded.opset_import.extend(model.opset_import)
    return folded


def _pool_instead_of_reducing(model: ModelProto) -> None:
    """A mean over an image has no int8 kernel, but the same thing spelled as pooling does."""
    graph = model.graph
    if not any(node.op_type == "ReduceMean" for node in graph.node):
        return
    shapes = onnx.shape_inference.infer_shapes(model).graph.value_info
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in shapes}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def axes_of(node: NodeProto) -> list[int]:
        """They are an attribute before opset 18."""
        given = constants.get(node.input[-1])
        return sorted(
            axis % 4 for axis in (numpy_helper.to_array(given) if given else attributes(node).get("axes", ()))
        )

    nodes = []
    for node in graph.node:
        if node.op_type == "ReduceMean" and ranks.get(node.input[0]) == 4 and axes_of(node) == [2, 3]:
            pooled = f"{node.output[0]}/pooled"
            nodes.append(helper.make_node("GlobalAveragePool", node.input[:1], [pooled]))
            shaping = "Identity" if attributes(node).get("keepdims", 1) else "Flatten"
            nodes.append(helper.make_node(shaping, [pooled], node.output))
        else:
            nodes.append(node)
    replace_nodes(graph, nodes)
