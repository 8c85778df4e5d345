"""Measures how far rounding shifts the mean of each layer's input, so that the layer's bias can make up for it.

It is the empirical bias correction of Nagel et al. (Data-Free Quantization, 2019), but for all layers in one pass: each
layer's result is replaced by the float model's, so that a shift holds only the rounding since the layers before.
"""

from copy import copy
from typing import Any

import numpy as np
from onnx import NodeProto

from automc.core import Calibration, Int8Format
from automc.runtimes._onnx_graph import OnnxGraph, rename_operands
from automc.runtimes.quantize._formats import Floats, QuantizedWeight
from automc.runtimes.quantize._observer import mean_by_channel
from automc.runtimes.quantize._plan import Int8Plan
from automc.runtimes.quantize._writer import Writer


def measure_drifts(
    graph: OnnxGraph, plan: Int8Plan, calibration: Calibration, inputs: Any, threads: int
) -> dict[str, Floats]:
    """For each layer's input, the mean error of each channel, after equalisation."""
    probe = graph.copy()
    exact = {name: f"exact/{name}" for node in graph.nodes for name in node.output if name}
    writer = _DriftWriter(probe, plan, calibration, exact)
    for node in map(copy, graph.nodes):
        rename_operands(node, exact)
        node.output[:] = [exact.get(name, "") for name in node.output]
        node.ClearField("name")
        writer.nodes.append(node)
    for node in probe.nodes:
        name = node.output[0]
        if name in plan.layers or name in plan.rescaling or name in plan.moving:
            writer.convert(node)
        else:
            for output in filter(None, node.output):
                writer.pass_on(output)
    probe.nodes = writer.nodes
    means = mean_by_channel(probe, list(writer.errors.values()), inputs, threads)
    return dict(zip(writer.errors, means, strict=True))


class _DriftWriter(Writer):
    """Writes all that lies between the layers in int8, and reads the layers' results from a float copy of the graph."""

    def __init__(self, graph: OnnxGraph, plan: Int8Plan, calibration: Calibration, exact: dict[str, str]) -> None:
        super().__init__(graph, plan, calibration, Int8Format())
        self._exact = exact
        self.errors: dict[str, str] = {}
        """The tensor that holds the error of each layer's input."""

    def pass_on(self, name: str) -> None:
        if name not in self._written:
            self.write("Identity", [self._exact[name]], [name])

    def convert_layer(self, node: NodeProto, quantized: QuantizedWeight | None) -> None:
        source, name = node.input[0], node.output[0]
        if source in self._written and source not in self.errors:
            wanted = self.add("Mul", self._exact[source], self._factors(source))
            self.errors[source] = self.add("Sub", self._dequantize(self._integer(source)), wanted)
        node.op_type = "Mul"
        node.input[:] = [self._exact[name], self.constant(self._factors(self._plan.results.get(name, name)))]
        del node.attribute[:]

    def _factors(self, name: str) -> Any:
        return self._by_channel(name, np.reciprocal(self._scales[name])) if name in self._scales else np.float32(1)
