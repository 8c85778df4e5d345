"""Converts an ONNX file to a PyTorch module, through onnx2torch."""

import re
import warnings
from collections import Counter

import onnx
from onnx import ModelProto, TensorProto, ValueInfoProto
from torch import nn

from automc.core import InputError, first_line
from automc.models._adapter import import_extra
from automc.models.onnx_files._lowering import lower

_QUANTIZED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "MatMulInteger", "MatMulNBits"}


def convert(path: str) -> tuple[nn.Module, dict[str, tuple[int | str, ...]], list[str], dict[str, str]]:
    """The module, the shape of each input by name, the outputs' names, and the file's metadata."""
    library, model = import_extra("onnx2torch", "onnx", "an ONNX file"), _read(path)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = {value.name: _declared_shape(value) for value in model.graph.input if value.name not in weights}
    if not inputs or not all(inputs.values()):
        raise InputError(f"model.source: each input of {path} needs a declared shape, whose first axis is the batch")
    outputs = [value.name for value in model.graph.output]
    _rename_nodes(model)
    batch = next(iter(inputs.values()))[0]
    model, replacements = lower(model, batch if isinstance(batch, int) else None)
    _check_operators(path, model)
    with warnings.catch_warnings(action="ignore"):  # It warns of what may differ, and the result is checked.
        graph = library.convert(model)
    for name, module in replacements.items():
        graph.set_submodule(name, module)
    for module in graph.modules():
        if hasattr(module, "ignore_bs_ch_size"):  # Otherwise a Resize fixes the batch and the channels.
            module.ignore_bs_ch_size = True
    for parameter in graph.parameters():
        parameter.data = parameter.data.contiguous()
    return graph, inputs, outputs, {entry.key: entry.value for entry in model.metadata_props}


def _read(path: str) -> ModelProto:
    try:
        model = onnx.load(path)
        onnx.checker.check_model(path)
    except OSError as error:
        raise InputError(f"model.source: {error.filename or path} cannot be read: {error.strerror}") from None
    except Exception as error:  # protobuf and the checker have kinds of their own.
        raise InputError(f"model.source: {path} is not a valid ONNX file: {first_line(error)}") from None
    if quantized := sorted(_QUANTIZED & {node.op_type for node in model.graph.node}):
        raise InputError(f"model.source: {path} is quantized already, by {quantized[0]}. Give the float32 file")
    if any(value.type.tensor_type.elem_type == TensorProto.FLOAT16 for value in model.graph.input):
        raise InputError(f"model.source: {path} takes float16. Give the float32 file")
    return model


def _declared_shape(value: ValueInfoProto) -> tuple[int | str, ...]:
    return tuple(
        size.dim_value if size.dim_value > 0 else size.dim_param or f"{value.name}_axis_{axis}"
        for axis, size in enumerate(value.type.tensor_type.shape.dim)
    )


def _rename_nodes(model: ModelProto) -> None:
    """Gives nodes safe names: the converter writes them into Python source, and a file may come from anyone."""
    taken: Counter[str] = Counter()
    for node in model.graph.node:
        words = re.findall(r"[A-Za-z0-9]+", node.name)
        # With the operator at its end, no name is a keyword or an attribute of a module.
        name = "_".join(words if words[-1:] == [node.op_type] else [*words, re.sub(r"\W", "", node.op_type)])
        name = name if name[0].isalpha() else f"node_{name}"
        node.name = f"{name}_{taken[name]}" if taken[name] else name
        taken[name] += 1


def _check_operators(path: str, model: ModelProto) -> None:
    """Converts each node alone, so that a message can name every operator that stops the conversion."""
    from onnx2torch.node_converters import get_converter
    from onnx2torch.onnx_graph import OnnxGraph

    graph, versions = OnnxGraph(model.graph), {each.domain: each.version for each in model.opset_import}
    problems: dict[str, str] = {}
    for node in graph.nodes.values():
        operator = f"{node.domain}.{node.operation_type}".lstrip(".")
        try:
            converter = get_converter(node.operation_type, versions[node.domain], node.domain)
        except NotImplementedError:
            problems[operator] = operator
            continue
        try:
            with warnings.catch_warnings(action="ignore"):
                converter(node, graph)
        except Exception as error:  # Each converter has limits of its own.
            problems.setdefault(operator, f"{operator} at {node.name} ({first_line(error)})")
    if problems:
        raise InputError(
            f"model.source: onnx2torch cannot convert these operators of {path}: {', '.join(problems.values())}"
        )
