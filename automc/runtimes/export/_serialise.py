"""Writes the file that ships. In a small model, names and repeated constants would outweigh several layers."""

from collections import Counter
from collections.abc import Iterator
from itertools import count, product
from string import ascii_letters

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper

from automc.runtimes._onnx_graph import attributes, nested_nodes, opset_of


def serialise(model: ModelProto) -> bytes:
    shipped = ModelProto()
    shipped.CopyFrom(model)
    graph = shipped.graph
    _share_constants(graph)
    _shorten_names(graph)
    for node in graph.node:
        node.ClearField("name")
        node.ClearField("doc_string")
        if not node.domain:
            node.ClearField("domain")
            _drop_defaults(node, opset_of(model))
    del graph.value_info[:]
    # A runtime refuses a later version than it knows, whatever the file holds.
    shipped.ir_version = helper.find_min_ir_version_for(shipped.opset_import, ignore_unknown=True)
    return shipped.SerializeToString()


def _rename_inputs(graph: GraphProto, names: dict[str, str]) -> None:
    for node in graph.node:
        for inner in nested_nodes(node):
            inner.input[:] = [names.get(name, name) for name in inner.input]


def _share_constants(graph: GraphProto) -> None:
    outputs = {value.name for value in graph.output}
    first: dict[tuple[object, ...], TensorProto] = {}
    names = {}
    for tensor in graph.initializer:
        unique = tensor.name in outputs or not tensor.raw_data
        key = (tensor.name,) if unique else (tensor.data_type, *tensor.dims, tensor.raw_data)
        names[tensor.name] = first.setdefault(key, tensor).name
    del graph.initializer[:]
    graph.initializer.extend(first.values())
    _rename_inputs(graph, names)


def _shorten_names(graph: GraphProto) -> None:
    """The most used get the shortest."""
    public = {value.name for value in (*graph.input, *graph.output)} | {""}
    uses = Counter(name for node in graph.node for name in node.input)
    inner = {tensor.name for tensor in graph.initializer} | {name for node in graph.node for name in node.output}
    taken = public | {name for node in graph.node for each in list(nested_nodes(node))[1:] for name in each.output}
    short = (name for name in _words() if name not in taken)
    names = dict(zip(sorted(inner - public, key=lambda name: (-uses[name], name)), short, strict=False))
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in graph.node:
        node.output[:] = [names.get(name, name) for name in node.output]
    _rename_inputs(graph, names)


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
