"""Rebuilds a trainable model from its folder, and exports it again once it has been trained further."""

from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from automc.config import ModelConfig, TargetConfig
from automc.core import GGUF, InputError, ModelFile
from automc.engine._rebuild_gguf import rebuild_language_model
from automc.engine._signature import zeros_like_described
from automc.models import adopt, build_model, copy_of, replay_normalisation, unwrapped
from automc.policies import Exporter
from automc.policies.methods import replay
from automc.runtimes import converting_runtime, runtime_of
from automc.store import read_artifact, write_file

_ORIGIN = "_automc_origin"


def rebuild(folder: Path, model: nn.Module | None, trust_code: bool) -> nn.Module:
    artifact = read_artifact(folder)
    manifest = artifact.manifest
    if manifest.file == GGUF:
        rebuilt = rebuild_language_model(folder, artifact)
        setattr(rebuilt, _ORIGIN, (artifact.policy, manifest))
        return rebuilt
    if model is None:
        if manifest.source is None:
            raise InputError(f"{folder} came from a model that was passed from Python. Pass it again, as `model`")
        if not trust_code:
            raise InputError(
                f"Pass the original architecture as `model`, or trust_code=True to import {manifest.source}"
            )
        model = build_model(ModelConfig(source=manifest.source, args=manifest.args), download=False)
    elif not isinstance(model, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, not a {type(model).__name__}")
    else:
        model = adopt(copy_of(unwrapped(model)), manifest.source, manifest.args)
    try:
        rebuilt = replay(replay_normalisation(model.cpu().eval(), manifest.normalisation), artifact)
    except (KeyError, IndexError, AttributeError, RuntimeError) as error:
        raise InputError(f"The model is not the architecture that {folder} was compressed from: {error}") from None
    setattr(rebuilt, _ORIGIN, (artifact.policy, manifest))
    return rebuilt.eval()


def export(model: nn.Module, path: Path, calibration: Any) -> None:
    if not hasattr(unwrapped(model), _ORIGIN):
        raise InputError("automc.export takes a model that automc.load returned")
    policy, manifest = getattr(unwrapped(model), _ORIGIN)
    if manifest.file == GGUF:
        raise InputError(
            "A language model is quantized again from its text: save it with save_pretrained, beside its tokenizer, "
            "and give that folder to `automc apply`"
        )
    model = deepcopy(unwrapped(model)).cpu().eval()
    example = zeros_like_described(manifest.inputs)
    spec, runtime = manifest.spec, converting_runtime(path)
    if runtime:  # It would store folded weights at their expanded size.
        spec = replace(spec, int8=replace(spec.int8, width_folding=False))
    exporter = Exporter(model, policy, example, spec)
    calibrated = manifest.calibration
    if calibration is not None:
        try:
            calibrated = exporter.calibrate(tree_map(lambda tensor: Tensor.cpu(tensor).detach(), calibration))
        except Exception as error:  # The runtime has many kinds of its own.
            raise InputError(f"`calibration` must be a batch of inputs like {manifest.inputs}: {error}") from error
    try:
        file = exporter.file(calibrated)
    except KeyError:
        raise InputError("The model's layers have changed since it was loaded. Pass a batch as `calibration`") from None
    if runtime:
        target = TargetConfig(runtime=runtime, batch_size=len(tree_leaves(example)[0]))
        file = runtime_of(target).shipped(ModelFile(file)).read()
    try:
        write_file(path, file)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}") from None
