"""An ONNX graph whose constants are numpy arrays, and small tools for reading and writing one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

PACKING_OPSET = 18
"""The first with BitwiseAnd, which unpacks low-bit weights."""
CONTRIB_DOMAIN = "com.microsoft"
"""That of ONNX Runtime's own operators."""
ATTENTION = "MultiHeadAttention"
"""One of those."""
SWISH = "QuickGelu"
"""Another: x × sigmoid(alpha × x), which is SiLU where alpha is 1."""

_MOST_VARINTS = 1024

Shape = tuple[int | str, ...]
"""An axis of no fixed size has a name."""


@dataclass
class OnnxGraph:
    """A graph whose weights may be views of a PyTorch model's, so that making and copying one costs no memory.

    Constants are never written to: a pass that changes one adds another.
    """

    nodes: list[NodeProto]
    constants: dict[str, NDArray[Any]]
    inputs: list[ValueInfoProto]
    outputs: list[ValueInfoProto]
    opset: int
    metadata: dict[str, str] = field(default_factory=dict)
    types: dict[str, TypeProto] = field(default_factory=dict)
    """Those of the tensors whose type could be inferred."""
    origins: dict[str, str] = field(default_factory=dict)
    """The parameter or buffer that each constant was computed from."""
    tied: set[str] = field(default_factory=set)
    """The layers whose weight is both an embedding table and a matrix."""
    former_names: dict[str, str] = field(default_factory=dict)
    """The name under which release 0.2.0 stored a tensor's range, where that differs."""

    @classmethod
    def of(cls, model: ModelProto) -> Self:
        graph = model.graph
        constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        inputs = [slot for slot in graph.input if slot.name not in constants]
        opset = next(each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
        return cls(list(graph.node), constants, inputs, list(graph.output), opset)

    def copy(self) -> Self:
        """A copy that can be edited, and shares only the arrays."""
        nodes = [copy(node) for node in self.nodes]
        return replace(self, nodes=nodes, constants=dict(self.constants), types=dict(self.types))

    @property
    def output_names(self) -> list[str]:
        return [output.name for output in self.outputs]

    def shape(self, name: str) -> Shape | None:
        """A tensor's shape, or None where even the rank is unknown."""
        if name in self.constants:
            return self.constants[name].shape
        if name not in self.types or not self.types[name].tensor_type.HasField("shape"):
            return None
        return tuple(axis.dim_param or axis.dim_value for axis in self.types[name].tensor_type.shape.dim)

    def rank(self, name: str) -> int | None:
        shape = self.shape(name)
        return None if shape is None else len(shape)

    def is_float(self, name: str) -> bool:
        """Whether a computed tensor is known to be float32."""
        return name in self.types and self.types[name].tensor_type.elem_type == TensorProto.FLOAT

    def set_shape(self, name: str, shape: Shape) -> None:
        """Records the shape of a float tensor."""
        self.types[name] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)

    def writers(self) -> dict[str, NodeProto]:
        return {name: node for node in self.nodes for name in node.output}

    def readers(self) -> dict[str, list[NodeProto]]:
        found = defaultdict(list)
        for node in self.nodes:
            for name in operands_of(node):
                found[name].append(node)
        return found

    def rename(self, names: Mapping[str, str]) -> None:
        """Gives inputs, outputs and the nodes' results other names."""
        rename_tensors([*self.inputs, *self.outputs], self.nodes, names)

    def set_nodes(self, nodes: Sequence[NodeProto]) -> None:
        """Makes `nodes` the graph, less whatever no output needs."""
        needed, live = set(self.output_names), []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                live.append(node)
                needed.update(operands_of(node))
        self.nodes = live[::-1]
        self.constants = {name: array for name, array in self.constants.items() if name in needed}

    def to_bytes(self, value_info: Iterable[ValueInfoProto] = ()) -> bytes:
        """The ONNX file. Protobuf's fields may simply be joined, which saves two copies of the weights."""
        skeleton = helper.make_graph(self.nodes, "main_graph", self.inputs, self.outputs, value_info=list(value_info))
        parts = [skeleton.SerializeToString()]
        for name, array in self.constants.items():
            parts.append(GraphProto(initializer=[_initializer(name, array)]).SerializeToString())
        domains = {inner.domain for node in self.nodes for inner in nested_nodes(node)} - {"", "ai.onnx"}
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(each, 1) for each in sorted(domains))]
        # A runtime refuses a later version than it knows, whatever the file holds.
        header = ModelProto(ir_version=helper.find_min_ir_version_for(opsets[:1]))
        # In protobuf's own order. OpenVINO takes a file that begins with two opsets for another format.
        trailer = ModelProto(opset_import=opsets)
        helper.set_model_props(trailer, self.metadata)
        length_delimited_graph = _varint(ModelProto.GRAPH_FIELD_NUMBER << 3 | 2) + _varint(sum(map(len, parts)))
        return b"".join([header.SerializeToString(), length_delimited_graph, *parts, trailer.SerializeToString()])


def _initializer(name: str, array: NDArray[Any]) -> TensorProto:
    """Shapes and axes are small numbers, which take one byte as varints and eight as raw data."""
    if array.dtype == np.int64 and array.size <= _MOST_VARINTS and (array >= 0).all():
        return TensorProto(name=name, data_type=TensorProto.INT64, dims=array.shape, int64_data=array.ravel().tolist())
    return numpy_helper.from_array(array, name)


def _varint(number: int) -> bytes:
    if number < 0x80:
        return bytes([number])
    return bytes([number & 0x7F | 0x80]) + _varint(number >> 7)


def chain_to(name: str, writers: Mapping[str, NodeProto], *operators: str) -> list[NodeProto]:
    """As many nodes as match the operators, going back from a tensor's writer through first operands."""
    chain: list[NodeProto] = []
    for operator in operators:
        node = writers.get(name)
        if node is None or node.op_type != operator:
            break
        chain.append(node)
        name = node.input[0]
    return chain


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def nested_nodes(node: NodeProto) -> Iterator[NodeProto]:
    """A node, and those in its branches and loop bodies, which may read the outer graph's tensors."""
    yield node
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from nested_nodes(inner)


def operands_of(node: NodeProto) -> list[str]:
    """Every tensor that a node reads, in its branches too."""
    return [name for inner in nested_nodes(node) for name in inner.input if name]


def rename_operands(node: NodeProto, names: Mapping[str, str]) -> None:
    for inner in nested_nodes(node):
        inner.input[:] = [names.get(name, name) for name in inner.input]


def rename_tensors(slots: Iterable[ValueInfoProto], nodes: Iterable[NodeProto], names: Mapping[str, str]) -> None:
    """Renames tensors in place: among a graph's inputs and outputs, and wherever the nodes read or write them."""
    for slot in slots:
        slot.name = names.get(slot.name, slot.name)
    for node in nodes:
        rename_operands(node, names)
        node.output[:] = [names.get(name, name) for name in node.output]


class Builder:
    """Collects new nodes for a graph. An operand is a tensor's name, or a numpy value, which becomes a constant."""

    def __init__(self, graph: OnnxGraph, prefix: str) -> None:
        self.nodes: list[NodeProto] = []
        self.graph, self._names = graph, (f"{prefix}/{serial}" for serial in count())

    def add(self, operator: str, *operands: Any, **settings: Any) -> str:
        name = self.fresh()
        self.write(operator, operands, [name], **settings)
        return name

    def write(self, operator: str, operands: Sequence[Any], outputs: Sequence[str], **settings: Any) -> None:
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.nodes.append(helper.make_node(operator, inputs, outputs, **settings))

    def constant(self, array: Any) -> str:
        name = self.fresh()
        self.graph.constants[name] = np.asarray(array)
        return name

    def fresh(self) -> str:
        return next(self._names)
