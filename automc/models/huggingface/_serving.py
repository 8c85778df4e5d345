"""`hf/`, the folder from which Hugging Face's libraries serve a text model's ONNX file."""

import json
from typing import Any

from automc.models.huggingface._checkpoint_files import find_file, read_json
from automc.models.huggingface._sentence import cross_encoder_files
from automc.models.huggingface._text import TextClassifierAdapter, pipeline_of
from automc.models.huggingface._tokenizer import Tokenizer


def serving_files(name: str, args: dict[str, Any], model: Any, tokenizer: Tokenizer) -> dict[str, bytes]:
    """All of the folder but the model. They are the original's own files."""
    files = {"config.json": _config(name, args, model)} | tokenizer.original_files()
    for file in _sentence_transformers_files(name, args, model):
        if path := find_file(name, file, args):
            files[file] = path.read_bytes()
    return files


def _sentence_transformers_files(name: str, args: dict[str, Any], model: Any) -> tuple[str, ...]:
    if pipeline := pipeline_of(model):
        return pipeline.files
    return cross_encoder_files(name, args) if TextClassifierAdapter.accepts(model) else ()


def _config(name: str, args: dict[str, Any], model: Any) -> bytes:
    """The original's, but for a head or labels that it did not have."""
    stated = read_json(name, "config.json", args) | {"architectures": [type(model).__name__]}
    if args.keys() & {"num_labels", "id2label", "problem_type"}:
        stated |= {key: getattr(model.config, key) for key in ("id2label", "label2id", "problem_type")}
    return json.dumps(stated, indent=2).encode()
