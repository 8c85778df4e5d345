"""Symbolic shape inference: the type of each tensor, and the value of each that is computed from shapes alone."""

from collections.abc import Sequence
from itertools import count
from math import prod
from typing import Any

import numpy as np
import sympy
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, TypeProto, checker, defs, helper, numpy_helper, shape_inference

from automc.runtimes._onnx_graph import OnnxGraph, attributes, operands_of

Sizes = NDArray[np.object_]
"""Integers and sympy expressions."""

_LONGEST_SHAPE = 16
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
# Earlier opsets count a window of `ceil_mode` that starts in the padding, which PyTorch and ONNX Runtime drop.
_POOLS, _POOLING_OPSET = ("MaxPool", "AveragePool"), 22


class Shapes:
    """Follows a graph's nodes in order, and fills in its `types`."""

    def __init__(self, graph: OnnxGraph) -> None:
        self._graph, self._opsets = graph, [helper.make_opsetid("", graph.opset)]
        self._sizes: dict[str, Sizes] = {}
        self._expressions: dict[str, Any] = {}
        self._unknowns = (f"unknown_{serial}" for serial in count())
        self.input_axes: dict[Any, tuple[str, int]] = {}
        """For each free axis of the inputs, the first input that has it and its place there."""
        for slot in graph.inputs:
            self._set_type(slot.name, slot.type)
            for axis, size in enumerate(self.of(slot.name) or ()):
                if not isinstance(size, int):
                    self.input_axes.setdefault(size, (slot.name, axis))

    def of(self, name: str) -> list[Any] | None:
        """A tensor's shape."""
        shape = self._graph.shape(name)
        return None if shape is None else [self._expressions.get(size, size) for size in shape]  # type: ignore[arg-type]

    def value(self, name: str) -> Sizes | None:
        """The value of a short tensor of integers. Each entry that cannot be known is a symbol of its own."""
        if name in self._graph.constants:
            array = self._graph.constants[name]
            return array.astype(object) if array.size <= _LONGEST_SHAPE and array.dtype.kind in "ib" else None
        shape = self.of(name)
        if name in self._sizes or shape is None or len(shape) > 1 or self.element_type(name) not in _INTEGERS:
            return self._sizes.get(name)
        if all(isinstance(size, int) and size <= _LONGEST_SHAPE for size in shape):
            symbols = [sympy.Symbol(next(self._unknowns), integer=True) for _ in range(prod(shape))]
            self._sizes[name] = np.array(symbols, object).reshape(shape)
        return self._sizes.get(name)

    def element_type(self, name: str) -> int:
        return self._type(name).tensor_type.elem_type

    def follow(self, node: NodeProto) -> Sizes | None:
        """Infers the types of a node's results. Returns the first's value, if shapes alone give it."""
        self._infer(node)
        name = node.output[0]
        if (shape := self._result_shape(node)) is not None and self.element_type(name):
            self._set_shape(name, shape)
        if self.element_type(name) not in (*_INTEGERS, TensorProto.BOOL) or (found := self._compute(node)) is None:
            return None
        found = np.asarray(found, object)
        self._sizes[name] = np.array([_plain(size) for size in found.flat], object).reshape(found.shape)
        self._set_shape(name, found.shape)
        return self._sizes[name]

    def _infer(self, node: NodeProto) -> None:
        graph = self._graph
        if node.domain or not all(name in graph.constants or name in graph.types for name in node.input if name):
            return
        types = {name: self._type(name) for name in operands_of(node) if name in graph.constants or name in graph.types}
        short = (
            name for name in node.input if name in graph.constants and graph.constants[name].size <= _LONGEST_SHAPE
        )
        data = {name: numpy_helper.from_array(graph.constants[name]) for name in short}
        try:
            schema = defs.get_schema(node.op_type, _POOLING_OPSET if node.op_type in _POOLS else graph.opset)
            results = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=self._opsets)
        except (defs.SchemaError, checker.ValidationError, shape_inference.InferenceError):
            return  # What stays unknown is only not folded.
        for name, result in results.items():
            if result.WhichOneof("value"):
                self._set_type(name, result)

    def _result_shape(self, node: NodeProto) -> Sequence[Any] | None:
        """The symbolic shape of a node's result.

        It is for the operators that take sizes, which ONNX can only infer from constants, and what is made of those.
        """
        if node.op_type == "Range":
            return self._range_shape(node)
        if node.op_type == "Slice":
            return self._prefix_shape(node)
        if node.op_type == "Add":
            left, right = map(self.of, node.input)
            return None if left is None or right is None else self._sum_shape(node.output[0], left, right)
        place = {"Reshape": 1, "Expand": 1, "ConstantOfShape": 0, "Resize": 3}.get(node.op_type, len(node.input))
        if place >= len(node.input) or (given := self.value(node.input[place])) is None or "axes" in attributes(node):
            return None
        target, source = [size if is_a_size(size) else None for size in given], self.of(node.input[0])
        if node.op_type == "Expand":
            return None if source is None else _broadcast_shapes(source, target)
        if node.op_type == "Reshape" and not attributes(node).get("allowzero"):
            target = [(source[at] if source else None) if size == 0 else size for at, size in enumerate(target)]
        if node.op_type == "Reshape" and source and target.count(None) == 1 and 0 not in target:
            rest = sympy.sympify(prod(source)) / prod(size for size in target if size is not None)
            target[target.index(None)] = _plain(rest) if rest.is_integer else None
        return target

    def _range_shape(self, node: NodeProto) -> list[Any] | None:
        match self._values(node.input):
            case [0, count, 1] if count is not None and is_a_size(count):
                return [count]
        return None

    def _prefix_shape(self, node: NodeProto) -> list[Any] | None:
        """The shape of a slice such as `positions[:, :length]`."""
        shape = self.of(node.input[0])
        match self._values(node.input[1:]):
            case [[0], [sympy.Expr() as end], [int(axis)], *steps] if shape and steps in ([], [[1]]) and is_a_size(end):
                shape[axis] = _plain(sympy.Min(shape[axis], end))
                return shape
        return None

    def _sum_shape(self, name: str, left: list[Any], right: list[Any]) -> list[Any] | None:
        shape, inferred = _broadcast_shapes(left, right), self.of(name)
        return inferred and [old if new is None else new for new, old in zip(shape, inferred, strict=True)]

    def _values(self, names: Sequence[str]) -> list[Any]:
        return [None if value is None else value.tolist() for value in map(self.value, names)]

    def _compute(self, node: NodeProto) -> Any:
        settings = attributes(node)
        if node.op_type in ("Shape", "Size"):
            if (shape := self.of(node.input[0])) is None:
                return None
            return prod(shape) if node.op_type == "Size" else shape[settings.get("start") : settings.get("end")]
        operands: list[Any] = [self.value(name) for name in node.input if name]
        if any(each is None for each in operands):
            return None
        known = [each.tolist() for each in operands[1:] if all(isinstance(size, int) for size in each.flat)]
        if len(known) == len(operands) - 1:
            match node.op_type, known:
                case "Gather", [indices]:
                    return np.take(operands[0], np.array(indices, int), settings.get("axis", 0))
                case "Slice", [[start], [end], *rest] if operands[0].ndim == 1 and rest[1:] in ([], [[1]]):
                    return operands[0][start:end]
                case "Unsqueeze", [axes]:
                    return np.expand_dims(operands[0], tuple(axes))
                case "Squeeze", [*axes]:
                    return np.squeeze(operands[0], *map(tuple, axes))
                case "Reshape", [target] if 0 not in target:
                    return operands[0].reshape(target)
                case "Cast", [] if settings["to"] in _INTEGERS and self.element_type(node.input[0]) in _INTEGERS:
                    return operands[0]
        match node.op_type, operands:
            case "Concat", _:
                return np.concatenate(operands, settings["axis"])
            case "Add" | "Sub" | "Mul", [left, right]:
                return {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}[node.op_type](left, right)
            case "Div", [left, right] if all(map(is_a_size, [*left.flat, *right.flat])) and 0 not in right:
                return left // right
            case "Where", [condition, left, right] if node.input[0] in self._graph.constants:
                return np.where(condition.astype(bool), left, right)
            case "Equal", [left, right]:
                pairs = np.broadcast(left, right)
                answers = [sympy.sympify(one - other).is_zero for one, other in pairs]
                return None if None in answers else np.reshape(answers, pairs.shape)
        return None

    def _type(self, name: str) -> TypeProto:
        if name in self._graph.constants:
            array = self._graph.constants[name]
            return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        return self._graph.types.get(name, TypeProto())

    def _set_shape(self, name: str, shape: Sequence[Any]) -> None:
        self._expressions |= {str(size): size for size in shape if isinstance(size, sympy.Expr)}
        sizes = [str(size) if isinstance(size, sympy.Expr) else size for size in shape]
        self._set_type(name, helper.make_tensor_type_proto(self.element_type(name), sizes))

    def _set_type(self, name: str, given: TypeProto) -> None:
        """Records a tensor's type.

        Each axis of unknown size gets a symbol, so that it is known again in later tensors.
        """
        kind = TypeProto()
        kind.CopyFrom(given)
        for axis in kind.tensor_type.shape.dim:
            if not axis.HasField("dim_value") and axis.dim_param not in self._expressions:
                is_input = any(slot.name == name for slot in self._graph.inputs)
                axis.dim_param = axis.dim_param if is_input and axis.dim_param else next(self._unknowns)
                self._expressions[axis.dim_param] = sympy.Symbol(axis.dim_param, integer=True, nonnegative=True)
        self._graph.types[name] = kind


def is_a_size(size: Any) -> bool:
    """Whether it cannot be negative, as the -1 that stands for the rest is."""
    return size >= 0 if isinstance(size, int) else bool(size.is_nonnegative)


def _plain(size: Any) -> Any:
    return size if isinstance(size, sympy.Expr) and not size.is_Integer else int(size)


def _broadcast_shapes(own: list[Any], asked: list[Any]) -> list[Any]:
    rank = max(len(own), len(asked))
    return list(map(_broadcast, [1] * (rank - len(own)) + own, [1] * (rank - len(asked)) + asked))


def _broadcast(own: Any, asked: Any) -> Any:
    # A prefix that falls short of its length cannot be broadcast against that length, unless it has one item.
    for prefix, length in ((own, asked), (asked, own)):
        if isinstance(prefix, sympy.Min) and length in prefix.args and not isinstance(length, int):
            return length
    if asked == 1 or own == asked or (isinstance(own, int) and own != 1):
        return own
    return asked if own == 1 or isinstance(asked, int) else None
