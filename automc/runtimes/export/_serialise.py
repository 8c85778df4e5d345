"""Writes the file that ships. In a small model, names and repeated constants would outweigh several layers."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, product
from string import ascii_letters
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, defs, helper

from automc.core import ModelFile
from automc.runtimes._onnx_graph import OnnxGraph, attributes, nested_nodes, rename_operands, rename_tensors

_FINGERPRINT_VALUES = 64
# Below this, a Transpose node is about as large as the matrix that it saves.
_FEWEST_TO_TRANSPOSE = 256


def serialise(graph: OnnxGraph) -> bytes:
    graph = graph.copy()
    _share_constants(graph)
    _shorten_names(graph)
    for node in graph.nodes:
        for inner in nested_nodes(node):
            inner.ClearField("name")
            inner.ClearField("doc_string")
            inner.ClearField("metadata_props")
        if not node.domain:
            node.ClearField("domain")
            _drop_defaults(node, graph.opset)
    return graph.to_bytes()


def with_output_names(file: ModelFile, names: list[str]) -> ModelFile:
    """The file with these output names: itself if it has them, or else a copy."""
    model = onnx.load_from_string(file.read())
    renamed = {output.name: name for output, name in zip(model.graph.output, names, strict=True) if output.name != name}
    if not renamed:
        return file
    rename_tensors(model.graph.output, model.graph.node, renamed)
    return ModelFile(model.SerializeToString())


def _share_constants(graph: OnnxGraph) -> None:
    """Equal constants are stored once, and so is a tied weight, which is one matrix and its transpose."""
    stored: dict[object, list[str]] = defaultdict(list)
    names, transposes = {}, []

    def twin_of(array: NDArray[Any]) -> str | None:
        alike = stored[_fingerprint(array)]
        return next((name for name in alike if np.array_equal(graph.constants[name], array)), None)

    for name, array in graph.constants.items():
        if name in graph.output_names:
            continue
        if twin := twin_of(array):
            names[name] = twin
        elif array.ndim == 2 and array.size >= _FEWEST_TO_TRANSPOSE and (twin := twin_of(array.T)):
            transposes.append(helper.make_node("Transpose", [twin], [name]))
        else:
            stored[_fingerprint(array)].append(name)
    for node in graph.nodes:
        rename_operands(node, names)
    for node in transposes:
        del graph.constants[node.output[0]]
    graph.set_nodes(transposes + graph.nodes)


def _fingerprint(array: NDArray[Any]) -> object:
    return array.dtype, array.shape, array.flat[:: max(array.size // _FINGERPRINT_VALUES, 1)].tobytes()


def _shorten_names(graph: OnnxGraph) -> None:
    """The most used get the shortest."""
    public = {value.name for value in (*graph.inputs, *graph.outputs)} | {""}
    uses = Counter(name for node in graph.nodes for name in node.input)
    inner = graph.constants.keys() | {name for node in graph.nodes for name in node.output}
    taken = public | {name for node in graph.nodes for each in list(nested_nodes(node))[1:] for name in each.output}
    short = (name for name in _words() if name not in taken)
    names = dict(zip(sorted(inner - public, key=lambda name: (-uses[name], name)), short, strict=False))
    graph.constants = {names.get(name, name): array for name, array in graph.constants.items()}
    rename_tensors((), graph.nodes, names)


def _words() -> Iterator[str]:
    for length in count(1):
        yield from map("".join, product(ascii_letters, repeat=length))


def _drop_defaults(node: NodeProto, opset: int) -> None:
    values, schema = attributes(node), defs.get_schema(node.op_type, opset).attributes
    needless = {
        name
        for name, value in values.items()
        if schema[name].default_value.type and value == helper.get_attribute_value(schema[name].default_value)
    }
    if node.op_type in ("Conv", "QLinearConv"):
        needless |= {"kernel_shape"} | {name for name in ("strides", "dilations") if set(values.get(name, ())) == {1}}
    kept = [attribute for attribute in node.attribute if attribute.name not in needless]
    del node.attribute[:]
    node.attribute.extend(kept)
