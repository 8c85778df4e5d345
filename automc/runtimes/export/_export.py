"""Turns a PyTorch model into a plain float ONNX graph, with each layer's node marked."""

import io
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import onnx
import torch
from onnx import GraphProto, ModelProto
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from automc.core import ExportSpec
from automc.models import forward, input_names, output_names, predict
from automc.runtimes._onnx_graph import mark_layer
from automc.runtimes.export._tidying import tidied

ONNX_SIZE_LIMIT = 2**31 - 1
_USUAL = ExportSpec()


class _Flat(nn.Module):
    """ONNX has lists of tensors where a model may have nests."""

    def __init__(self, model: nn.Module, example: Any, features: Iterable[str] | None) -> None:
        super().__init__()
        self.model, self._features = model, None if features is None else tuple(features)
        self._nesting = tree_flatten(example)[1]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = tree_unflatten(tensors, self._nesting)
        if self._features is None:
            return tuple(predict(self.model, inputs))
        return tuple(forward(self.model, inputs, self._features))


def export_float(
    model: nn.Module, example: Any, form: ExportSpec = _USUAL, features: Iterable[str] | None = None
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
    inputs, outputs = input_names(example), output_names(model, count, shipped=features is None)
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
    return tidied(exported)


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
