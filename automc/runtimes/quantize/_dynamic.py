"""int8 for a linear layer over a sequence, whose input is scaled anew on each run.

A transformer's activations have outliers that no calibrated range suits, and float operators lie between its layers.
"""

import numpy as np
from onnx import NodeProto, TensorProto

from automc.runtimes._onnx_graph import Builder


class DynamicWriter:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._quantized: dict[str, list[str]] = {}

    def multiply(self, node: NodeProto, levels: str, scales: str, outputs: int) -> None:
        """Turns a MatMul into the last of the nodes that the runtime fuses into one int8 kernel."""
        builder, source = self._builder, node.input[0]
        if source not in self._quantized:
            self._quantized[source] = [builder.fresh() for _ in range(3)]
            builder.write("DynamicQuantizeLinear", [source], self._quantized[source])
        integers, scale, zero = self._quantized[source]
        product = builder.add("MatMulInteger", integers, levels, zero, np.zeros(outputs, np.int8))
        node.op_type = "Mul"
        node.input[:] = [builder.add("Cast", product, to=TensorProto.FLOAT), builder.add("Mul", scale, scales)]
