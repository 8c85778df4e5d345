"""Measures the range of the tensors that will be integers."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from automc.runtimes._onnx_graph import Builder, opset_of, replace_nodes
from automc.runtimes.backends._onnxruntime import Session
from automc.runtimes.quantize._plan import plan_int8

Ranges = dict[str, tuple[float, float]]

# An example's extreme that is rarer than this is clipped, which leaves finer steps for all the others.
_COVERED = 0.98
_AXES_AS_AN_INPUT = 18


def calibrate(model: ModelProto, layers: Collection[str], inputs: Any, threads: int = 1) -> Ranges:
    """The ranges that `quantize` needs in order to put `layers` in int8."""
    names = sorted(plan_int8(model.graph, layers).calibrated)
    if not names:
        return {}
    probe = ModelProto()
    probe.CopyFrom(model)
    graph = probe.graph
    del graph.output[:]
    builder = Builder(graph, "calibration")
    operands, settings = ([np.array([1])], {}) if opset_of(model) >= _AXES_AS_AN_INPUT else ([], {"axes": [1]})
    for name in names:
        flat = builder.add("Flatten", name)
        for end in ("Min", "Max"):
            extreme = builder.add(f"Reduce{end}", flat, *operands, **settings)
            graph.output.append(helper.make_tensor_value_info(extreme, TensorProto.FLOAT, None))
    replace_nodes(graph, [*graph.node, *builder.nodes])
    # A tensor's rows need not be the examples: a detector's head has one for each region, if there are any.
    batches = Session(probe.SerializeToString(), threads).batches(inputs)
    extremes = [np.concatenate(parts, axis=None) for parts in zip(*batches, strict=True)]
    extremes = [each if len(each) else np.zeros(1) for each in extremes]
    # Zero must be exact: it is what padding and ReLU write.
    return {
        name: (min(0.0, float(np.quantile(lows, 1 - _COVERED))), max(0.0, float(np.quantile(highs, _COVERED))))
        for name, lows, highs in zip(names, extremes[::2], extremes[1::2], strict=True)
    }
