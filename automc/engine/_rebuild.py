"""Rebuilds a trainable model from its folder."""

from pathlib import Path

from torch import nn

from automc.config import ModelConfig
from automc.core import InputError
from automc.graph import operate
from automc.models import build_model, load_weights
from automc.store import read_artifact


def rebuild(folder: Path, model: nn.Module | None, trust_code: bool) -> nn.Module:
    artifact = read_artifact(folder)
    manifest = artifact.manifest
    if model is None:
        if manifest.source is None:
            raise InputError(f"{folder} came from a model that was passed from Python. Pass it again, as `model`")
        if not trust_code:
            raise InputError(
                f"Pass the original architecture as `model`, or trust_code=True to import {manifest.source}"
            )
        model = build_model(ModelConfig(source=manifest.source, args=manifest.args))
    elif not isinstance(model, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}")
    try:
        rebuilt = operate(model.module if isinstance(model, nn.DataParallel) else model, manifest.surgery)
    except (KeyError, IndexError, AttributeError, RuntimeError) as error:
        raise InputError(f"The model is not the architecture that {folder} was compressed from: {error}") from None
    load_weights(rebuilt, artifact.safetensors)
    return rebuilt.eval()
