"""Spells parts of a finished graph in the forms that ONNX Runtime's CPU provider runs fastest."""

from math import gcd

import numpy as np
from onnx import NodeProto, TensorProto, helper

from automc.core import Int8Format
from automc.runtimes._layers import is_affine
from automc.runtimes._onnx_graph import ATTENTION, CONTRIB_DOMAIN, SWISH, Builder, OnnxGraph, attributes, chain_to

# Before opset 17, a layer normalisation begins with a mean.
_NORMALISING = ("LayerNormalization", "ReduceMean")
# An int8 sigmoid, from its result back to its operand.
_GATE = ("DequantizeLinear", "QuantizeLinear", "Sigmoid", "DequantizeLinear")
# In one band of a shrunk image.
_FEWEST_ROWS, _MOST_ROWS = 4, 8


def tuned(graph: OnnxGraph, int8: Int8Format) -> OnnxGraph:
    """A copy that computes the same, or the graph itself for another runtime. Its layers are no longer marked."""
    if not int8.tuned:
        return graph
    graph = graph.copy()
    tuner = _Tuner(graph)
    for node in graph.nodes:
        rewrites = tuner.linear_layer, tuner.residual_sum, tuner.masked_attention, tuner.silu, tuner.shrunk_image
        if not any(rewrite(node) for rewrite in rewrites):
            tuner.nodes.append(node)
    graph.set_nodes(tuner.nodes)
    return graph


class _Tuner(Builder):
    """Matches patterns. Each method says whether a node ended its own, in which case it has written the replacement."""

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__(graph, "tuned")
        self._writers, self._readers = graph.writers(), graph.readers()
        self._is_unpadded: dict[str, str] = {}

    def linear_layer(self, node: NodeProto) -> bool:
        """Gemm takes its bias along. The runtime makes one of MatMul and Add itself, but only if the batch is fixed."""
        graph, shape = self.graph, self.graph.shape(node.output[0]) or ()
        if node.op_type != "Add" or len(shape) < 3 or sum(isinstance(size, str) for size in shape) > 1:
            return False
        bias, name = node.input if node.input[0] in graph.constants else node.input[::-1]
        product = self._writers.get(name)
        if product is None or product.op_type != "MatMul" or not is_affine(graph, product):
            return False
        source, weight = product.input
        inputs, outputs = graph.constants[weight].shape
        if bias not in graph.constants or graph.shape(bias) != (outputs,) or len(self._readers[name]) > 1:
            return False
        rows = self.add("Gemm", self.add("Reshape", source, np.array([-1, inputs])), weight, bias)
        self.write("Reshape", [rows, np.array([-1 if isinstance(size, str) else size for size in shape])], node.output)
        return True

    def residual_sum(self, node: NodeProto) -> bool:
        """The runtime would fuse Add into SkipLayerNormalization, which is four times as slow as the two apart."""
        name = node.output[0]
        if node.op_type != "Add" or any(self.graph.rank(each) != 3 for each in node.input):
            return False
        if not (self.graph.is_float(name) and any(reader.op_type in _NORMALISING for reader in self._readers[name])):
            return False
        self.write("Sum", node.input, [name])
        return True

    def masked_attention(self, node: NodeProto) -> bool:
        """Rewrites attention to skip its mask when nothing is padded.

        Only without a mask does the runtime use flash attention, and a single text has no padding to mask.
        """
        if node.op_type != ATTENTION or not any(node.input[4:]):
            return False
        mask = node.input[4]
        if mask not in self._is_unpadded:
            self._is_unpadded[mask] = self.add("Cast", self.add("ReduceMin", mask, keepdims=0), to=TensorProto.BOOL)
        branches = {}
        for branch, operands in (("then_branch", node.input[:3]), ("else_branch", node.input)):
            result = helper.make_tensor_value_info(self.fresh(), TensorProto.FLOAT, None)
            inner = helper.make_node(ATTENTION, operands, [result.name], domain=node.domain, **attributes(node))
            branches[branch] = helper.make_graph([inner], branch, [], [result])
        self.write("If", [self._is_unpadded[mask]], node.output, **branches)
        return True

    def silu(self, node: NodeProto) -> bool:
        """Rewrites SiLU as one float operator.

        Between two int8 layers SiLU is faster in float: the int8 sigmoid looks up one value at a time.
        """
        if node.op_type != "Mul":
            return False
        for source, gate in (node.input, node.input[::-1]):
            values, gated = chain_to(source, self._writers, "DequantizeLinear"), chain_to(gate, self._writers, *_GATE)
            if values and len(gated) == len(_GATE) and values[0].input == gated[-1].input:
                self.write(SWISH, [source], node.output, domain=CONTRIB_DOMAIN, alpha=1.0)
                return True
        return False

    def shrunk_image(self, node: NodeProto) -> bool:
        """Resize works pixel by pixel. Matrix products shrink an input's rows, then its columns, and crop it too."""
        graph, settings = self.graph, attributes(node)
        if node.op_type != "Resize" or settings.get("mode") != b"linear" or not any(node.input[3:]):
            return False
        centres = settings.get("coordinate_transformation_mode", b"half_pixel")
        if centres != b"half_pixel" or settings.get("antialias") or "axes" in settings:
            return False
        source, starts = node.input[0], np.zeros(2, int)
        while (crop := self._writers.get(source)) and crop.op_type == "Slice":
            match [name in graph.constants and graph.constants[name].tolist() for name in crop.input[1:]]:
                case [[start], _, [2 | 3 as axis], [1]] if start >= 0:
                    source = crop.input[0]
                    starts[axis - 2] += start
                case _:
                    break
        sides = [(graph.shape(name) or ())[2:] for name in (source, node.input[0], node.output[0])]
        if not all(len(each) == 2 and all(isinstance(size, int) for size in each) for each in sides):
            return False
        whole, cropped, result = np.array(sides)
        is_input = any(source == slot.name for slot in graph.inputs)
        if not (is_input and graph.is_float(source)) or (cropped < result).any() or (result % _FEWEST_ROWS).any():
            return False
        for axis in range(2):
            shrunk = self._shrunk_rows(source, starts[axis], cropped[axis], result[axis])
            width = result[0] if axis else whole[1]
            source = self.add("Transpose", self.add("Reshape", shrunk, np.array([0, 0, -1, width])), perm=[0, 1, 3, 2])
        self.write("Identity", [source], node.output)
        return True

    def _shrunk_rows(self, images: str, start: int, length: int, count: int) -> str:
        """Resizes `length` rows to `count`, in bands. Each band is a small matrix times the few rows that it reads."""
        centres = ((np.arange(count) + 0.5) * length / count - 0.5).reshape(-1, gcd(count, _MOST_ROWS))
        reach = min(int(np.ptp(centres[0])) + 3, length)
        rows = np.minimum(centres[:, :1].astype(int), length - reach) + np.arange(reach)
        shares = np.maximum(1 - np.abs(centres[:, :, None] - rows[:, None]), 0)
        return self.add("MatMul", shares.astype(np.float32), self.add("Gather", images, start + rows, axis=2))
