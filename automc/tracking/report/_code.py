"""Code that runs the best file on the runtime that it was chosen for."""

import json
import re
from collections.abc import Iterator
from typing import Any

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
_LITERT = """import numpy as np
from ai_edge_litert.interpreter import Interpreter

model = Interpreter("best/model.tflite")
model.allocate_tensors()
for each in model.get_input_details():
    model.set_tensor(each["index"], np.zeros(each["shape"], each["dtype"]))  # your data goes here
model.invoke()
outputs = [model.get_tensor(each["index"]) for each in model.get_output_details()]"""
_OPENVINO = """import numpy as np
import openvino

model = openvino.Core().compile_model("best/model.onnx", "CPU", {{"INFERENCE_PRECISION_HINT": "f32"}})
{inputs}
outputs = model(inputs).to_tuple()"""
_ONNXRUNTIME = """import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession("best/model.onnx"{providers})
{inputs}
outputs = session.run(None, {feed})"""


def loading_code(runtime: str, described: Any) -> str:
    """`described` is the manifest's `inputs`."""
    if runtime == "litert":
        return _LITERT
    by_name = isinstance(described, dict) and all(isinstance(each, str) for each in described.values())
    if by_name:
        items = [f"{json.dumps(name)}: {zeros}" for name, each in described.items() for zeros in _zeros(each)]
        opening, closing = "{", "}"
        feed = "{each.name: inputs[each.name] for each in session.get_inputs()}"
    else:
        items = list(_zeros(described))
        opening, closing = "[", "]"
        feed = "{each.name: array for each, array in zip(session.get_inputs(), inputs)}"
    inputs = "\n".join([f"inputs = {opening}  # your data goes here", *(f"    {item}," for item in items), closing])

    if runtime == "openvino":
        return _OPENVINO.format(inputs=inputs)
    provider = _PROVIDERS.get(runtime, runtime)
    providers = f", providers=[{json.dumps(provider)}]" if provider.endswith("Provider") else ""
    return _ONNXRUNTIME.format(providers=providers, inputs=inputs, feed=feed)


def _zeros(described: Any) -> Iterator[str]:
    """An array for each tensor. A run folder may come from anyone, so only a type and a shape reach the code."""
    if isinstance(described, dict | list):
        for each in described.values() if isinstance(described, dict) else described:
            yield from _zeros(each)
    elif found := re.fullmatch(r"(\w+)(\[[\d, ]*\])", str(described)):
        yield f'np.zeros({found[2]}, "{found[1]}")'
