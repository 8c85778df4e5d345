"""Measures the range of the tensors that will be integers."""

from collections.abc import Collection
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from automc.runtimes._int8_plan import plan_int8
from automc.runtimes._session import Session

Ranges = dict[str, tuple[float, float]]

# An example's extreme that is rarer than this is clipped, which leaves finer steps for all the others.
_COVERED = 0.98


def calibrate(model: ModelProto, layers: Collection[str], inputs: Any, threads: int = 1) -> Ranges:
    """The ranges that `quantize` needs in order to put `layers` in int8."""
    names = sorted(plan_int8(model.graph, layers).calibrated)
    if not names:
        return {}
    probe = ModelProto()
    probe.CopyFrom(model)
    graph = probe.graph
    del graph.output[:]
    graph.initializer.append(numpy_helper.from_array(np.array([1]), "calibration/axes"))
    for name in names:
        graph.node.append(helper.make_node("Flatten", [name], [f"{name}/flat"]))
        for end in ("Min", "Max"):
            graph.node.append(helper.make_node(f"Reduce{end}", [f"{name}/flat", "calibration/axes"], [f"{name}/{end}"]))
            graph.output.append(helper.make_tensor_value_info(f"{name}/{end}", TensorProto.FLOAT, None))
    extremes = [output.numpy() for output in Session(probe.SerializeToString(), threads).predict(inputs)]
    # Zero must be exact: it is what padding and ReLU write.
    return {
        name: (min(0.0, float(np.quantile(lows, 1 - _COVERED))), max(0.0, float(np.quantile(highs, _COVERED))))
        for name, lows, highs in zip(names, extremes[::2], extremes[1::2], strict=True)
    }
