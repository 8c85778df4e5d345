"""Rewrites what an ONNX file spells in several nodes, or does only for ONNX Runtime's sake."""

from typing import Any

import numpy as np
from onnx import NodeProto

from automc.runtimes._onnx_graph import CONTRIB_DOMAIN, SWISH, Builder, OnnxGraph, attributes, chain_to


def simplify(model: OnnxGraph) -> None:
    rewriter = _Rewriter(model)
    for node in model.nodes:
        rewrites = rewriter.dynamic_layer, rewriter.gelu, rewriter.silu, rewriter.idle_channels
        if not any(rewrite(node) for rewrite in rewrites):
            rewriter.nodes.append(node)
    model.set_nodes(rewriter.nodes)


class _Rewriter(Builder):
    """Matches patterns. Each method says whether a node ended its own, in which case it has written the replacement."""

    def __init__(self, model: OnnxGraph) -> None:
        super().__init__(model, "tflite")
        self._writers = model.writers()
        self._channels = {
            each.name: axis.dim_value for each in model.inputs for axis in each.type.tensor_type.shape.dim[1:2]
        }

    def dynamic_layer(self, node: NodeProto) -> bool:
        match chain_to(node.output[0], self._writers, "Mul", "Cast", "MatMulInteger", "DynamicQuantizeLinear"):
            case [_, _, product, rounding] if (scaling := self._writers.get(node.input[1])) and (
                scaling.op_type == "Mul" and scaling.input[0] == rounding.output[1]
            ):
                weight = self.add("DequantizeLinear", product.input[1], scaling.input[1], *product.input[3:], axis=1)
                self.write("MatMul", [rounding.input[0], weight], node.output)
                return True
        return False

    def gelu(self, node: NodeProto) -> bool:
        """x × (erf(x / √2) + 1) × 0.5, as PyTorch writes it. LiteRT has no erf."""
        match chain_to(node.output[0], self._writers, "Mul", "Mul"):
            case [_, product] if (gate := self._writers.get(product.input[1])) and self._has(node, 0.5):
                match chain_to(gate.output[0], self._writers, "Add", "Erf", "Div"):
                    case [_, _, scaled] if scaled.input[0] == product.input[0]:
                        if self._has(gate, 1) and self._has(scaled, 2**0.5):
                            # ONNX has Gelu only from opset 20, and ONNX Runtime always.
                            self.write("Gelu", product.input[:1], node.output, domain=CONTRIB_DOMAIN)
                            return True
        return False

    def silu(self, node: NodeProto) -> bool:
        if node.op_type != SWISH or attributes(node).get("alpha") != 1:
            return False
        self.write("Mul", [node.input[0], self.add("Sigmoid", node.input[0])], node.output)
        return True

    def idle_channels(self, node: NodeProto) -> bool:
        """Matches a convolution whose int8 input was widened by channels with weights of zero."""
        match chain_to(node.output[0], self._writers, "Conv", "DequantizeLinear", "QuantizeLinear", "Gather"):
            case [_, restoring, rounding, gather] if stored := self._writers.get(node.input[1]):
                count, settings = self._channels.get(gather.input[0]), attributes(node)
                order, weight = self._array(gather.input[1]), self._array(stored.input[0])
                if not count or order is None or weight is None or stored.op_type != "DequantizeLinear":
                    return False
                widens = attributes(gather).get("axis") == 1 and np.array_equal(order.ravel()[:count], range(count))
                if widens and settings.get("group", 1) == 1 and not weight[:, count:].any():
                    rounded = self.add("QuantizeLinear", gather.input[0], *rounding.input[1:])
                    source = self.add("DequantizeLinear", rounded, *restoring.input[1:])
                    narrow = self.add("DequantizeLinear", weight[:, :count], *stored.input[1:], **attributes(stored))
                    self.write("Conv", [source, narrow, *node.input[2:]], node.output, **settings)
                    return True
        return False

    def _array(self, name: str) -> Any:
        return self.graph.constants.get(name)

    def _has(self, node: NodeProto, operand: float) -> bool:
        found = self._array(node.input[1])
        return found is not None and found.size == 1 and bool(np.isclose(found, operand))
