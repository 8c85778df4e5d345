"""Turns a PyTorch model into a plain float ONNX graph, with each layer's node marked."""

import io
import logging
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any, NamedTuple
from unittest.mock import patch

import onnx
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from automc.core import ExportSpec, InputError, first_line
from automc.models import adapter_of, forward, numbered, predict
from automc.runtimes._layers import RECURRENT, mark_layer, module_of, weight_operands
from automc.runtimes._onnx_graph import OnnxGraph, nested_nodes
from automc.runtimes.export._folding import fold_constants
from automc.runtimes.export._fusion import fuse_layers
from automc.runtimes.export._masks import simplify_masks

ONNX_SIZE_LIMIT = 2**31 - 1
BATCH = "batch"
_USUAL = ExportSpec()
_LONGEST_CAUSE = 300
_NUMBERED = "numbered_"


class CodeLine(NamedTuple):
    """A place in the model's source."""

    file: str
    number: int


class ExportError(InputError):
    """PyTorch's exporter cannot translate the model."""


class _Flat(nn.Module):
    """A model that takes and gives lists of tensors, as ONNX does, where it may have had nests."""

    def __init__(self, model: nn.Module, example: Any, features: Iterable[str] | None) -> None:
        super().__init__()
        self.model, self._features = model, None if features is None else tuple(features)
        self._nesting = tree_flatten(example)[1]

    # torch.export in torch 2.9 fails on a guard that names one of `*tensors`.
    def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        inputs = tree_unflatten(tensors, self._nesting)
        if self._features is None:
            return tuple(predict(self.model, inputs))
        return tuple(forward(self.model, inputs, self._features))


def export_float(
    model: nn.Module, example: Any, spec: ExportSpec = _USUAL, features: Iterable[str] | None = None
) -> OnnxGraph:
    """Exports the model as a simplified float ONNX graph.

    `model` must be in evaluation mode, and keep its weights while the graph is in use.
    With `features`, even none, the graph gives what training compares, in place of the outputs that ship.
    """
    graph, _ = trace(model, example, spec, features)
    return simplified(graph, model)


def simplified(traced: OnnxGraph, model: nn.Module) -> OnnxGraph:
    """A copy with its constants, shape arithmetic and batch normalisation folded, and its layers marked."""
    graph = traced.copy()
    fold_constants(graph)
    simplify_masks(graph)
    _mark_layers(graph, model)
    fuse_layers(graph)
    return graph


def trace(
    model: nn.Module, example: Any, spec: ExportSpec, features: Iterable[str] | None = None
) -> tuple[OnnxGraph, list[CodeLine]]:
    """The graph as PyTorch's exporter writes it, and the lines at which it made a constant of a tensor."""
    adapter, flat = adapter_of(model), _Flat(model, example, features).eval()
    tensors = tuple(tree_leaves(example))
    with torch.no_grad():
        count = len(flat(tensors))
    inputs, outputs = adapter.input_names(example), numbered("output", count)
    if features is None:
        outputs = [*spec.output_names, *adapter.output_names(count)[len(spec.output_names) :]][:count]
    axes, own = declared_axes(model, example, spec), adapter.dynamic_axes(example)
    axes |= {name: ({0: BATCH} if spec.free_batch else {}) | own.get(name, {}) for name in outputs}
    exporter = _with_dynamo if spec.dynamo else _with_torchscript
    with warnings.catch_warnings(record=True, action="always") as caught, _quietly():
        graph = exporter(flat, tensors, axes, input_names=inputs, output_names=outputs, opset_version=spec.opset)
    if graph.opset != spec.opset:
        raise ExportError(f"it needs target.opset={graph.opset}")
    # An exporter drops an input that nothing reads, as a mask is once all attention has gone, but users still feed it.
    slots = {slot.name: slot for slot in graph.inputs}
    graph.inputs = [
        slots.get(name) or _slot(name, each, axes[name]) for name, each in zip(inputs, tensors, strict=True)
    ]
    graph.metadata = adapter.metadata(example)
    graph.origins = {name: name.removeprefix("model.") for name in graph.constants if name.startswith("model.")}
    lines = (CodeLine(each.filename, each.lineno) for each in caught if each.category is torch.jit.TracerWarning)
    return graph, list(dict.fromkeys(lines))


def declared_axes(model: nn.Module, example: Any, spec: ExportSpec) -> dict[str, dict[int, str]]:
    """For each input, in order, the names of its free axes."""
    adapter = adapter_of(model)
    names = adapter.input_names(example)
    axes = {name: {0: BATCH} if spec.free_batch else {} for name in names}
    for place, axis in spec.free_axes:
        axes[names[place]][axis] = f"{names[place]}_axis_{axis}"
    own = adapter.dynamic_axes(example)
    return {name: labels | own.get(name, {}) for name, labels in axes.items()}


def _slot(name: str, tensor: Tensor, free: dict[int, str]) -> onnx.ValueInfoProto:
    element_type = onnx.helper.np_dtype_to_tensor_dtype(tensor.numpy().dtype)
    return onnx.helper.make_tensor_value_info(name, element_type, [free.get(*axis) for axis in enumerate(tensor.shape)])


def _with_torchscript(flat: _Flat, tensors: tuple[Tensor, ...], axes: dict[str, Any], **settings: Any) -> OnnxGraph:
    """The older exporter, which is several times faster. The weights stay out of its file, and so are not copied."""
    file: Any = io.BytesIO()
    # It refuses a number as a name, though that is what it calls an output that was given none.
    spelled = {name: f"{_NUMBERED}{name}" if name.isdigit() else name for name in axes}
    settings |= {key: [spelled[name] for name in settings[key]] for key in ("input_names", "output_names")}
    with _as_export_error():
        torch.onnx.export(
            flat,
            (tensors,),
            file,
            dynamo=False,
            dynamic_axes={spelled[name]: labels for name, labels in axes.items()},
            export_params=False,
            keep_initializers_as_inputs=True,
            do_constant_folding=False,
            **settings,
        )
    graph, state = OnnxGraph.of(onnx.load_from_string(file.getvalue())), flat.state_dict()
    graph.constants |= {slot.name: state[slot.name].numpy() for slot in graph.inputs if slot.name in state}
    graph.inputs = [slot for slot in graph.inputs if slot.name not in state]
    for name in filter(str.isdigit, axes):
        graph.rename({name: f"/{name}", spelled[name]: name})
    return graph


def _with_dynamo(flat: _Flat, tensors: tuple[Tensor, ...], axes: dict[str, Any], **settings: Any) -> OnnxGraph:
    """The newer exporter, which knows other operators."""
    free = [axes[name] for name in settings["input_names"]]
    # torch.export takes an axis of size one to be fixed.
    tensors = tuple(
        torch.cat([each, each]) if 0 in labels and len(each) == 1 else each
        for each, labels in zip(tensors, free, strict=True)
    )
    shapes = (tuple(free),) if any(free) else None
    with _as_export_error():
        program = torch.onnx.export(flat, (tensors,), dynamic_shapes=shapes, optimize=False, verbose=False, **settings)
    assert program is not None
    graph = OnnxGraph.of(program.model_proto)
    for slot in (*graph.inputs, *graph.outputs):
        slot.ClearField("metadata_props")
    for node in graph.nodes:
        # As the older exporter names it, after the module that made it.
        scopes = next((each.value for each in node.metadata_props if each.key == "pkg.torch.onnx.name_scopes"), "")
        paths = [path for path in scopes.split("'") if path.startswith("model.")]
        node.name = f"/{max(paths, key=len, default='model').replace('.', '/')}/{node.name}"
    return graph


@contextmanager
def _as_export_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The exporters have many kinds of their own.
        cause: BaseException = error
        while isinstance(cause, torch.onnx.OnnxExporterError) and cause.__cause__:
            cause = cause.__cause__
        raise ExportError(first_line(cause)[:_LONGEST_CAUSE]) from error


@contextmanager
def _quietly() -> Iterator[None]:
    """Silences the exporters. When they fail, both print the whole graph, the older from C++ and to stdout."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    # The older switches its log on at every export.
    torch._C._jit_set_onnx_log_enabled(False)
    try:
        with patch.object(torch._C, "_jit_set_onnx_log_enabled"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(disabled)


def _mark_layers(graph: OnnxGraph, model: nn.Module) -> None:
    """A layer has the name of its module, or that of its weight where the module may have several."""
    sharing = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        sharing[parameter].append(name)
    aliases = {name: names for names in sharing.values() for name in names}

    def is_table(name: str) -> bool:
        return isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding | nn.EmbeddingBag)

    users = defaultdict(list)
    for node in (inner for outer in graph.nodes for inner in nested_nodes(outer)):
        if not (places := weight_operands(graph, node)):
            continue
        origin = graph.origins.get(node.input[places[0]])
        if origin is None:
            mark_layer(node, f"{module_of(node)}.{node.op_type.lower()}".lstrip("."))
            continue
        name = next((each for each in aliases.get(origin, ()) if is_table(each) == (node.op_type == "Gather")), origin)
        module, _, attribute = name.rpartition(".")
        layer = module if module and (attribute == "weight" or node.op_type in RECURRENT) else name
        mark_layer(node, layer)
        users[aliases.get(origin, [origin])[0]].append((layer, node.op_type == "Gather"))
    graph.tied = {layer for uses in users.values() if len({table for _, table in uses}) == 2 for layer, _ in uses}
