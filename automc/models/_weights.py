"""Saving, loading and hashing a model's weights."""

import hashlib
import re
from collections import Counter
from collections.abc import Container, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from automc.core import InputError
from automc.models._checkpoint import read_state_dict

# What DataParallel, torch.compile and a Lightning module put before each name.
_WRAPPER = re.compile(r"^(?:module|model)\.|\b_orig_mod\.")
_NORM_REPRS = (nn.BatchNorm2d.extra_repr, nn.LayerNorm.extra_repr, nn.GroupNorm.extra_repr)
_COUNTER = "num_batches_tracked"


def save_weights(model: nn.Module) -> bytes:
    """The state dict as safetensors, which takes only contiguous tensors that share no memory."""
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in _tensors(model.state_dict()).items()}
    sharing = Counter(tensor.untyped_storage().data_ptr() for tensor in state.values())
    for name, tensor in state.items():
        if sharing[tensor.untyped_storage().data_ptr()] > 1:
            state[name] = tensor.clone()
    return safetensors.torch.save(state)


def load_weights(model: nn.Module, data: bytes) -> None:
    """Load what `save_weights` wrote. Weights that do not fit leave the model as it was."""
    try:
        state = safetensors.torch.load(data)
    except SafetensorError as error:
        raise InputError(f"the saved weights are damaged: {error}") from None
    _load(model, state, "the saved weights do not fit the model")


def load_weights_file(model: nn.Module, path: Path) -> None:
    """Load a user's `model.weights`: safetensors, or a state dict that is bare or inside a checkpoint."""
    own = model.state_dict()
    state = {_without_wrapper_prefix(name, own): value for name, value in read_state_dict(path).items()}
    _load(model, state, f"model.weights: {path} does not fit the model")


def weights_digest(model: nn.Module) -> str:
    """Equal for models of equal architecture and weights, in any process and memory layout."""
    digest = hashlib.sha256(_description(model).encode())
    for name, tensor in _tensors(model.state_dict()).items():
        digest.update(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _description(model: nn.Module) -> str:
    """Its `repr` without addresses, and as torch 2.14 has it: older releases do not print a norm's `bias`."""
    text, completed = re.sub(r" at 0x[0-9a-fA-F]+", "", repr(model)), {}
    for module in model.modules():
        if type(module).extra_repr in _NORM_REPRS and "bias=" not in (printed := module.extra_repr()):
            completed[printed] = re.sub(r"affine=\w+", rf"\g<0>, bias={module.bias is not None}", printed)
    for printed, whole in completed.items():
        text = text.replace(printed, whole)
    return text


def _tensors(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _without_wrapper_prefix(name: str, own: Container[str]) -> str:
    bare = name
    while bare not in own and _WRAPPER.search(bare):
        bare = _WRAPPER.sub("", bare, count=1)
    return bare if bare in own else name


def _load(model: nn.Module, state: Mapping[str, Any], message: str) -> None:
    own = model.state_dict(keep_vars=True)
    # Frozen norms, and checkpoints from before PyTorch 0.4.1, lack this counter, which no output depends on.
    counters = {name: state.get(name, value) for name, value in own.items() if name.endswith(_COUNTER)}
    state = {name: value for name, value in state.items() if not name.endswith(_COUNTER)} | counters
    wanted, given = _tensors(own), _tensors(state)
    # A file may hold a tied tensor under only one of its names.
    covered = {id(wanted[name]) for name in given if name in wanted}
    mismatches = {
        "missing": [name for name, tensor in wanted.items() if id(tensor) not in covered],
        "unexpected": [name for name in state if name not in own],
        "of another shape": [
            f"{name} is {list(given[name].shape)}, not {list(tensor.shape)}"
            for name, tensor in wanted.items()
            if name in given and not nn.parameter.is_lazy(tensor) and given[name].shape != tensor.shape
        ],
    }
    details = [
        f"{len(names)} {kind} ({names[0]}{', ...' if names[1:] else ''})" for kind, names in mismatches.items() if names
    ]
    if details:
        raise InputError(f"{message}: {'; '.join(details)}")
    # The model's own dict carries the module versions, without which some models refuse to load.
    own.update(state)
    model.load_state_dict(own)
