"""Replaces attention's products, softmax and transposes by ONNX Runtime's MultiHeadAttention."""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from automc.runtimes._onnx_graph import ATTENTION, CONTRIB_DOMAIN, Builder, OnnxGraph, attributes
from automc.runtimes.export._masks import padding_mask

# Each of these gives, for a tensor's axes, their places in [batch, token, head, channel].
_HEADS_FIRST, _TOKENS_LAST, _TOKENS_FIRST = [0, 2, 1, 3], [0, 2, 3, 1], [0, 1, 2, 3]
_PARTS_AND_HEADS_FIRST = [2, 0, 3, 1, 4]


@dataclass(frozen=True)
class _Operand:
    """The queries, keys or values, before they were cut into heads."""

    name: str
    part: int | None
    """Which third of the tensor they are, where one layer computes all three."""
    factor: float


def fuse_attention(graph: OnnxGraph) -> None:
    """Attention with any other mask than one of padding, or with a bias, stays as it is."""
    fuser = _Fuser(graph)
    for node in graph.nodes:
        if not (node.op_type == "Reshape" and fuser.fuse(node)):
            fuser.nodes.append(node)
    graph.set_nodes(fuser.nodes)


class _Fuser(Builder):
    """Matches attention backwards, from the Reshape that joins its heads."""

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__(graph, "attention")
        self._writers = graph.writers()
        self._masks: dict[str, str] = {}

    def fuse(self, join: NodeProto) -> bool:
        turn = self._writer(join.input[0], "Transpose")
        mixing = turn and attributes(turn).get("perm") == _HEADS_FIRST and self._writer(turn.input[0], "MatMul")
        softmax = mixing and self._writer(mixing.input[0], "Softmax")
        if not (mixing and softmax) or attributes(softmax).get("axis", -1) not in (-1, 3):
            return False
        scores, mask = softmax.input[0], None
        if masking := self._writer(scores, "Add"):
            scores, mask = masking.input[0], padding_mask(self.graph, masking.input[1], self._writers)
            if mask is None:
                return False
        scores, scale = self._unscaled(scores)
        if not (product := self._writer(scores, "MatMul")):
            return False
        query, key = self._operand(product.input[0], _HEADS_FIRST), self._operand(product.input[1], _TOKENS_LAST)
        value = self._operand(mixing.input[1], _HEADS_FIRST)
        if not (query and key and value) or value.factor != 1 or not (heads := self._heads(product, mixing, join)):
            return False
        # The operator takes a scale of zero for its default.
        if not (scale := scale * query.factor * key.factor):
            return False

        operands, settings = self._tensors([query, key, value]), {"num_heads": heads, "scale": scale}
        if mask:
            real, fill = mask
            if real not in self._masks:
                self._masks[real] = self.add("Cast", real, to=TensorProto.INT32)
            operands += ["", self._masks[real]]
            settings["mask_filter_value"] = max(fill, float(np.finfo(np.float32).min))
        self.write(ATTENTION, operands, join.output, domain=CONTRIB_DOMAIN, **settings)
        return True

    def _writer(self, name: str, operator: str) -> NodeProto | None:
        node = self._writers.get(name)
        return node if node and node.op_type == operator else None

    def _unscaled(self, name: str) -> tuple[str, float]:
        """The tensor that this one is a constant multiple of, and the factor."""
        factor = 1.0
        while (node := self._writers.get(name)) and node.op_type in ("Mul", "Div"):
            constant = self.graph.constants.get(node.input[1])
            if constant is None or constant.size != 1 or constant.ndim > 1 or not constant.all():
                break
            name, factor = node.input[0], factor * constant.item() ** (1 if node.op_type == "Mul" else -1)
        return name, factor

    def _operand(self, name: str, axes: list[int]) -> _Operand | None:
        name, factor = self._unscaled(name)
        while turn := self._writer(name, "Transpose"):
            axes = [axes[at] for at in np.argsort(attributes(turn).get("perm", [3, 2, 1, 0]))]
            name, earlier = self._unscaled(turn.input[0])
            factor *= earlier
        part = None
        if axes == _HEADS_FIRST and (taken := self._part(name)):
            name, part = taken
        elif axes != _TOKENS_FIRST:
            return None
        if not (cut := self._writer(name, "Reshape")):
            return None
        before, after = self.graph.shape(cut.input[0]), self.graph.shape(name)
        if not (before and after) or len(before) != 3 or before[:2] != after[:2] or not isinstance(before[2], int):
            return None
        return _Operand(cut.input[0], part, factor)

    def _part(self, name: str) -> tuple[str, int] | None:
        """The tensor of [batch, token, 3, head, channel] that this one was taken from, and its place among the 3."""
        node, constants = self._writers.get(name), self.graph.constants
        if node is None or len(node.input) != 2 or node.input[1] not in constants:
            return None
        given = constants[node.input[1]].tolist()
        if node.op_type == "Squeeze" and given == [0] and (split := self._writer(node.input[0], "Split")):
            node, part = split, list(split.output).index(node.input[0])
            if len(split.output) != 3:
                return None
        elif node.op_type == "Gather" and given in (0, 1, 2):
            part = given
        else:
            return None
        turn = self._writer(node.input[0], "Transpose")
        if attributes(node).get("axis") or not turn or attributes(turn).get("perm") != _PARTS_AND_HEADS_FIRST:
            return None
        return (turn.input[0], part) if (self.graph.shape(node.input[0]) or ())[:1] == (3,) else None

    def _heads(self, product: NodeProto, mixing: NodeProto, join: NodeProto) -> int | None:
        """Their number, if no operand is broadcast and the result has a row for each query."""
        match [self.graph.shape(name) for name in (*product.input, mixing.input[1], join.output[0])]:
            case [(batch, int(heads), length, int(channels)), keys, values, joined] if keys and values:
                fits = keys[:3] == (batch, heads, channels) and values == (batch, heads, keys[3], channels)
                is_float = self.graph.is_float(join.output[0])
                return heads if fits and is_float and joined == (batch, length, heads * channels) else None
        return None

    def _tensors(self, operands: list[_Operand]) -> list[str]:
        thirds: dict[str, list[str]] = {}
        for operand in operands:
            if operand.part is not None and operand.name not in thirds:
                thirds[operand.name] = [self.fresh() for _ in range(3)]
                self.write("Split", [operand.name], thirds[operand.name], axis=2, num_outputs=3)
                batch, length, width = self.graph.shape(operand.name) or ()
                for name in thirds[operand.name]:
                    self.graph.set_shape(name, (batch, length, int(width) // 3))
        return [each.name if each.part is None else thirds[each.name][each.part] for each in operands]
