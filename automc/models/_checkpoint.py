"""Finding the state dict in a weights file, without running any code from it."""

import argparse
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from automc.core import InputError

_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module", "weights")
_WORKAROUND = "If you trust the file, leave model.weights out and give a model.source that returns the loaded model."


def read_state_dict(path: Path) -> dict[str, Any]:
    where = f"model.weights: {path}"
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InputError(f"{where} cannot be read: {error.strerror}") from None
    if not head:
        raise InputError(f"{where} is empty")
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{where} is a Git LFS pointer, not the weights; run `git lfs pull`")
    try:
        # A safetensors file is an 8-byte length and then JSON, whatever it is called.
        content = safetensors.torch.load_file(path) if head[8:10] == b'{"' else _load_torch_file(path)
    # A damaged pickle can raise nearly anything.
    except Exception as error:
        raise InputError(f"{where} {_explain(error)}") from None
    return _unwrap(content, where)


def _load_torch_file(path: Path) -> object:
    # Training scripts often store their arguments, and a Namespace is only data.
    with (
        torch.serialization.safe_globals([argparse.Namespace]),
        warnings.catch_warnings(action="ignore"),
        path.open("rb") as file,
    ):
        return torch.load(file, map_location="cpu", weights_only=True)


def _explain(error: Exception) -> str:
    if pickled := re.search(r"GLOBAL ([\w.]+)", str(error)):
        return f"holds a pickled {pickled[1]}, and automc runs no code from weights.\n{_WORKAROUND}"
    if "TorchScript" in str(error):
        return "is a TorchScript archive; save the original model's state_dict() instead"
    return "is truncated or damaged, or is neither a PyTorch nor a safetensors file"


def _unwrap(content: object, where: str) -> dict[str, Any]:
    if not isinstance(content, Mapping):
        raise InputError(f"{where} holds a {type(content).__name__}, not a state dict")
    for key in _USUAL_KEYS:
        if isinstance(content.get(key), Mapping):
            return _unwrap(content[key], where)
    if not any(isinstance(value, torch.Tensor) for value in content.values()):
        found = ", ".join(map(str, list(content)[:8])) or "none"
        raise InputError(f"{where} has no state dict, bare or under {', '.join(_USUAL_KEYS)}; its keys are: {found}")
    return {str(name): value for name, value in content.items()}
