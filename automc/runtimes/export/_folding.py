"""Constant folding. It also removes shape arithmetic, repeated nodes and those that do nothing, in one pass."""

from collections import deque
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from automc.runtimes._onnx_graph import Builder, OnnxGraph, attributes, rename_operands
from automc.runtimes.backends._onnxruntime import open_session, session_options
from automc.runtimes.export._shapes import Shapes, Sizes, is_a_size

_RANDOM = ("Random", "Bernoulli", "Multinomial")
_REPEATING = ("ConstantOfShape", "Expand", "Tile")
# Repeats of more bytes than this are left to the runtime, so that the file does not grow.
_MOST_REPEATED_BYTES = 2**16
_LONGEST_SHARED = 16


def fold_constants(graph: OnnxGraph) -> None:
    folder = _Folder(graph)
    while folder.pending:
        folder.visit(folder.pending.popleft())
    for name in graph.output_names:
        if name in folder.aliases:
            folder.write("Identity", [folder.aliases[name]], [name])
    graph.set_nodes(folder.nodes)


class _Folder(Builder):
    """Visits a graph's nodes in order, and keeps those that must run."""

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__(graph, "folded")
        self.pending = deque(graph.nodes)
        self.aliases: dict[str, str] = {}
        """The tensor that stands for each one that has been removed."""
        self._shapes = Shapes(graph)
        self._first: dict[object, list[str]] = {}
        self._zeros: set[str] = set()

    def visit(self, node: NodeProto) -> None:
        rename_operands(node, self.aliases)
        constants = self.graph.constants
        if node.op_type == "If" and node.input[0] in constants:
            self._inline(node, attributes(node)["then_branch" if constants[node.input[0]].item() else "else_branch"])
            return
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            self._define(node.output[0], numpy_helper.to_array(node.attribute[0].t))
            return
        is_pure = not node.op_type.startswith(_RANDOM) and not any(each.HasField("g") for each in node.attribute)
        key = node.op_type, len(node.output), *node.input, *(each.SerializeToString() for each in node.attribute)
        if is_pure and self._is_repeat(key, list(node.output)):
            return
        sizes = self._shapes.follow(node)
        if (source := self._passed_on(node)) is not None:
            self.aliases[node.output[0]] = source
        elif sizes is not None and self._restate(node.output[0], sizes):
            return
        elif not (is_pure and self._fold(node)):
            self._keep(node)

    def _is_repeat(self, key: object, names: list[str]) -> bool:
        first = self._first.setdefault(key, names)
        if first is names or not all(first):
            return False
        self.aliases |= {name: self.aliases.get(one, one) for name, one in zip(names, first, strict=True) if name}
        return True

    def _define(self, name: str, array: NDArray[Any]) -> str:
        """Short constants are shared, so that the nodes which read them can be seen to repeat."""
        is_shared = array.size <= _LONGEST_SHARED and name not in self.graph.origins
        if is_shared and self._is_repeat((array.dtype.str, array.shape, array.tobytes()), [name]):
            return self.aliases[name]
        self.graph.constants[name] = array
        return name

    def _inline(self, node: NodeProto, branch: Any) -> None:
        self.graph.constants |= {tensor.name: numpy_helper.to_array(tensor) for tensor in branch.initializer}
        pairs = zip(branch.output, node.output, strict=True)
        results = [helper.make_node("Identity", [inner.name], [outer]) for inner, outer in pairs]
        self.pending.extendleft(reversed([*branch.node, *results]))

    def _passed_on(self, node: NodeProto) -> str | None:
        """The operand that a node returns unchanged, if there is one."""
        shapes, constants, operator = self._shapes, self.graph.constants, node.op_type
        if operator == "Identity":
            return node.input[0]
        if operator == "Cast":
            return node.input[0] if shapes.element_type(node.input[0]) == attributes(node)["to"] else None
        if operator == "Pad":
            return node.input[0] if node.input[1] in constants and not constants[node.input[1]].any() else None
        if (shape := shapes.of(node.output[0])) is None:
            return None
        if operator in ("Reshape", "Expand", "Flatten") and shapes.of(node.input[0]) == shape:
            return node.input[0]
        if operator in ("Add", "Mul"):
            for source, other in (node.input, node.input[::-1]):
                neutral = 0 if operator == "Add" else 1
                is_neutral = other in constants and (constants[other] == neutral).all()
                # A removed block leaves `x + zeros_like(x)`.
                if (is_neutral or (operator == "Add" and other in self._zeros)) and shapes.of(source) == shape:
                    return source
        return None

    def _restate(self, name: str, sizes: Sizes) -> bool:
        """Reads sizes from constants and from the inputs, so that no shape has to wait for a layer's result."""
        axes, element_type = self._shapes.input_axes, self._shapes.element_type(name)
        if all(isinstance(size, int) for size in sizes.flat):
            self._define(name, sizes.astype(helper.tensor_dtype_to_np_dtype(element_type)))
            return True
        is_simple = all(isinstance(size, int) or size in axes for size in sizes.flat)
        if not is_simple or sizes.ndim > 1 or element_type != TensorProto.INT64:
            return False
        if not self._is_repeat((sizes.shape, *sizes.flat), [name]):
            pieces = [np.array([size]) if isinstance(size, int) else self._axis(*axes[size]) for size in sizes.flat]
            if sizes.ndim:
                self.write("Concat", pieces, [name], axis=0)
            else:
                self.write("Squeeze", pieces, [name])
        return True

    def _axis(self, source: str, axis: int) -> str:
        if (source, axis) not in self._first:
            self._first[source, axis] = [self.add("Gather", self.add("Shape", source), np.array([axis]))]
        return self._first[source, axis][0]

    def _fold(self, node: NodeProto) -> bool:
        constants, origins = self.graph.constants, self.graph.origins
        operands = {name: constants.get(name) for name in node.input if name}
        if any(array is None for array in operands.values()):
            return False
        results = _evaluate(node, operands, self.graph.opset)
        if not all(isinstance(result, np.ndarray) for result in results):
            return False
        if node.op_type in _REPEATING and results[0].nbytes > _MOST_REPEATED_BYTES:
            return False
        largest = max(filter(origins.__contains__, operands), key=lambda name: constants[name].size, default=None)
        for name, result in zip(filter(None, node.output), results, strict=True):
            if largest:
                origins[name] = origins[largest]
            self._define(name, result)
        return True

    def _keep(self, node: NodeProto) -> None:
        if node.op_type == "ConstantOfShape" and not any(
            numpy_helper.to_array(each.t).any() for each in node.attribute
        ):
            self._zeros.add(node.output[0])
        if node.op_type == "Reshape" and node.input[1] not in self.graph.constants:
            self._fix_target(node)
        self.nodes.append(node)

    def _fix_target(self, node: NodeProto) -> None:
        """Gives a Reshape a constant target, in which 0 keeps an axis and -1 takes the rest."""
        sizes, source = self._shapes.value(node.input[1]), self._shapes.of(node.input[0]) or []
        if sizes is None or not all(size == -1 or (is_a_size(size) and size != 0) for size in sizes):
            return
        result = self._shapes.of(node.output[0]) or list(sizes)
        target = []
        for at, size in enumerate(result):
            if isinstance(size, int):
                target.append(size)
            # An axis that depends on the data may be empty, and the rest of nothing is undefined.
            elif size in self._shapes.input_axes and source[at : at + 1] == [size]:
                target.append(0)
            else:
                target.append(-1)
        if target.count(-1) <= 1:
            node.input[1] = self._define(self.fresh(), np.array(target))
            del node.attribute[:]


def _evaluate(node: NodeProto, operands: dict[str, Any], opset: int) -> list[Any]:
    if node.op_type == "Transpose":
        # A view, as every linear layer's weight passes through here.
        return [operands[node.input[0]].transpose(attributes(node).get("perm"))]
    outputs = [ValueInfoProto(name=name) for name in node.output if name]
    options = session_options(threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return open_session(OnnxGraph([node], operands, [], outputs, opset).to_bytes(), options).run(None, {})
