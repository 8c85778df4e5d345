"""Runs a graph once, which gives the shape of every tensor and the value of those that depend only on shapes."""

from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray
from onnx import TensorProto, ValueInfoProto

from automc.core import InputError
from automc.runtimes._onnx_graph import OnnxGraph
from automc.runtimes.backends._onnxruntime import open_session, session_options


def blank_inputs(model: OnnxGraph, batch_size: int) -> dict[str, NDArray[np.float32]]:
    inputs = {}
    for slot in model.inputs:
        shape = [axis.dim_value for axis in slot.type.tensor_type.shape.dim]
        if slot.type.tensor_type.elem_type != TensorProto.FLOAT or not shape or not all(shape[1:]):
            raise InputError(f"litert takes float32 inputs of a fixed shape but for the batch, and {slot.name} is not")
        inputs[slot.name] = np.zeros((shape[0] or batch_size, *shape[1:]), np.float32)
    return inputs


def sample_tensors(model: OnnxGraph, inputs: dict[str, NDArray[np.float32]]) -> dict[str, NDArray[Any]]:
    names = [name for node in model.nodes for name in node.output if name]
    probe = replace(model, outputs=[ValueInfoProto(name=name) for name in names])
    options = session_options(threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    computed = open_session(probe.to_bytes(), options).run(names, inputs)
    return model.constants | inputs | dict(zip(names, computed, strict=True))
