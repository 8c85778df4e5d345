"""Runs a graph once, which gives the shape of every tensor and the value of those that depend only on shapes."""

from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, ValueInfoProto, numpy_helper

from automc.core import InputError
from automc.runtimes.backends._onnxruntime import open_session, session_options


def blank_inputs(model: ModelProto, batch_size: int) -> dict[str, NDArray[np.float32]]:
    constants, inputs = {tensor.name for tensor in model.graph.initializer}, {}
    for slot in (each for each in model.graph.input if each.name not in constants):
        shape = [axis.dim_value for axis in slot.type.tensor_type.shape.dim]
        if slot.type.tensor_type.elem_type != TensorProto.FLOAT or not shape or not all(shape[1:]):
            raise InputError(f"litert takes float32 inputs of a fixed shape but for the batch, and {slot.name} is not")
        inputs[slot.name] = np.zeros((shape[0] or batch_size, *shape[1:]), np.float32)
    return inputs


def sample_tensors(model: ModelProto, inputs: dict[str, NDArray[np.float32]]) -> dict[str, NDArray[Any]]:
    probe = ModelProto()
    probe.CopyFrom(model)
    names = [name for node in model.graph.node for name in node.output if name]
    del probe.graph.output[:]
    probe.graph.output.extend(ValueInfoProto(name=name) for name in names)
    options = session_options(threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    computed = open_session(probe.SerializeToString(), options).run(names, inputs)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return constants | inputs | dict(zip(names, computed, strict=True))
