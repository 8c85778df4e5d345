"""Code that runs the best file on the runtime that it was chosen for."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from automc.core import Artifact, from_json

_PROVIDERS = {"cuda": "CUDAExecutionProvider", "tensorrt": "TensorrtExecutionProvider"}
_LITERT = """import numpy as np
from ai_edge_litert.interpreter import Interpreter

model = Interpreter("best/model.tflite")
model.allocate_tensors()
for each in model.get_input_details():
    model.set_tensor(each["index"], np.zeros(each["shape"], each["dtype"]))  # your data goes here
model.invoke()
outputs = [model.get_tensor(each["index"]) for each in model.get_output_details()]"""
_LLAMACPP = """# llama.cpp: a chat in the terminal, or a server
llama-cli -m best/model.gguf
llama-server -m best/model.gguf

# Ollama
echo "FROM ./best/model.gguf" > Modelfile
ollama create my-model -f Modelfile
ollama run my-model"""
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
_SENTENCE_TRANSFORMER = """from sentence_transformers import SentenceTransformer

model = SentenceTransformer("best/hf", backend="onnx")
vectors = model.encode(["Your text goes here."])"""
_CROSS_ENCODER = """from sentence_transformers import CrossEncoder

model = CrossEncoder("best/hf", backend="onnx")
scores = model.predict([("A query", "A passage")])"""
_OPTIMUM = """from optimum.onnxruntime import ORTModel{head}
from transformers import AutoTokenizer

model = ORTModel{head}.from_pretrained("best/hf", subfolder="onnx")
inputs = AutoTokenizer.from_pretrained("best/hf")({texts}, return_tensors="pt")
outputs = model(**inputs)"""
_TEXTS_BY_HEAD = {
    "ForSequenceClassification": '"Your text goes here."',
    "ForTokenClassification": '"Your text goes here."',
    "ForQuestionAnswering": '"A question", "Its context"',
}


@dataclass(frozen=True)
class _CheckpointConfig:
    """What a Hugging Face `config.json` says of the model's head."""

    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None


def loading_code(runtime: str, artifact: Artifact) -> str:
    if runtime == "litert":
        return _LITERT
    if runtime == "llamacpp":
        return _LLAMACPP
    if runtime == "onnxruntime" and {"hf/onnx/model.onnx", "hf/config.json"} <= artifact.extras.keys():
        return _library_code(artifact.extras["hf/config.json"].read())
    described = artifact.manifest.inputs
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
    if provider != "onnxruntime" and not provider.endswith("Provider"):
        return ""
    providers = f", providers=[{json.dumps(provider)}]" if provider.endswith("Provider") else ""
    if provider == _PROVIDERS["tensorrt"]:
        options = {"trt_int8_enable": bool(artifact.policy.int8), "trt_fp16_enable": bool(artifact.policy.float16)}
        providers = f", providers={[(provider, options), _PROVIDERS['cuda']]}"
    return _ONNXRUNTIME.format(providers=providers, inputs=inputs, feed=feed)


def _library_code(config_json: bytes) -> str:
    """Example code for the library that serves such a checkpoint.

    The config only chooses; none of its text reaches the code.
    """
    config = from_json(_CheckpointConfig, config_json, "hf/config.json")
    architecture = config.architectures[0] if config.architectures else ""
    if architecture.endswith("ForSequenceClassification") and len(config.id2label or ()) == 1:
        return _CROSS_ENCODER
    for head, texts in _TEXTS_BY_HEAD.items():
        if architecture.endswith(head):
            return _OPTIMUM.format(head=head, texts=texts)
    return _SENTENCE_TRANSFORMER


def _zeros(described: Any) -> Iterator[str]:
    """An array for each tensor. A run folder may come from anyone, so only a type and a shape reach the code."""
    if isinstance(described, dict | list):
        for each in described.values() if isinstance(described, dict) else described:
            yield from _zeros(each)
    elif found := re.fullmatch(r"(\w+)(\[[\d, ]*\])", str(described)):
        yield f'np.zeros({found[2]}, "{found[1]}")'
