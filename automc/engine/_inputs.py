"""Loads the user's model, data and reward, and refuses what cannot work."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from automc.config import Config, DataConfig, code_digest, function_digest, load_code
from automc.core import Choice, InputError
from automc.data import Data, Split, load_data
from automc.engine._targets import choose_task, with_targets
from automc.engine._workload import Subject
from automc.models import (
    as_built,
    build_model,
    forward,
    image_settings,
    load_source,
    load_tokenizer,
    load_weights_file,
    weights_digest,
)
from automc.reward import Reward
from automc.runtimes import ONNX_SIZE_LIMIT
from automc.tasks import Task


@dataclass(frozen=True)
class Inputs:
    config: Config
    task: Task
    subject: Subject
    source: Callable[..., nn.Module] | None
    data: Data
    reward: Reward | None
    identity: dict[str, str]
    """What a resumed search must share with the one before, by config key."""
    warnings: tuple[str, ...]
    tokenizer: bytes
    trained_here: bool = False
    """Whether `pretrain` has been done."""


def load_inputs(
    config: Config, model: nn.Module | None, data: Mapping[str, Any] | None, reward: Reward | None
) -> Inputs:
    if reward is not None:
        config = config.model_copy(update={"goal": config.goal.with_custom_reward()})
    elif config.goal.reward:
        reward = load_code(config.goal.reward, "goal.reward")
    if reward is not None and not callable(reward):
        raise InputError(f"The reward must be a function of (candidate, baseline), not a {type(reward).__name__}")
    reference = config.model.source if config.model and model is None else None
    task, model = choose_task(config), _load_model(config, model)
    image_defaults = {}
    if reference and config.model:
        image_defaults = image_settings(config.model, model)
        config = config.model_copy(update={"model": as_built(config.model, model)})
    tokenizer = load_tokenizer(config.model, model, config.data.max_length) if config.data.text else None
    loaded = _load_data(
        config,
        partial(
            load_data,
            seed=config.seed,
            given=data,
            task=config.task,
            image_defaults=image_defaults,
            tokenizer=tokenizer,
        ),
    )
    subject = _in_a_layout_that_works(Subject(model, loaded.train, loaded.validation), loaded.warnings)
    subject, loaded = with_targets(config, task, subject, loaded)
    source = load_source(reference) if reference else None
    identity = _identity(config, reference, model, loaded, reward)
    return Inputs(
        config, task, subject, source, loaded, reward, identity, loaded.warnings, tokenizer.file() if tokenizer else b""
    )


def _load_model(config: Config, given: nn.Module | None) -> nn.Module:
    if given is None:
        if config.model is None:
            raise InputError("There is no model: set model.source, or pass `model` from Python")
        # A model without weights must come out the same on resume.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed)
            model = build_model(config.model)
    elif not isinstance(given, nn.Module):
        raise InputError(f"`model` must be a torch.nn.Module, not a {type(given).__name__}")
    elif config.model and any(each.name.startswith("model.args.") for each in config.hyperparameters()):
        raise InputError("model.args can only be searched for a model that is built from model.source")
    else:
        model = given.module if isinstance(given, nn.DataParallel) else given
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    if size > ONNX_SIZE_LIMIT:
        raise InputError(f"The model's weights take {size / 1e9:.2f} GB, and one ONNX file holds at most 2 GB")
    if given is not None:
        model = deepcopy(model).cpu().eval()
        if config.model and config.model.weights:
            load_weights_file(model, config.model.weights)
    # A frozen layer could not recover from its pruning.
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    return model


def _load_data(config: Config, load: Callable[[DataConfig], Data]) -> Data:
    """Where the image size is searched, images are decoded at the largest."""
    sizes = next((each for each in config.hyperparameters() if each.name == "data.image.size"), None)
    if sizes is None or config.data.image.size is None:
        return load(config.data)
    largest = max(sizes.options) if isinstance(sizes, Choice) else int(sizes.high)
    data = load(config.fixed({sizes.name: largest}).data)
    splits: dict[str, Any] = {name: getattr(data, name) for name in ("train", "validation", "test")}
    return replace(data, **{name: split and split.resized(config.data.image.size) for name, split in splits.items()})


def _in_a_layout_that_works(subject: Subject, hints: tuple[str, ...]) -> Subject:
    def plain(split: Split) -> Split:
        return replace(split, channels_last=False)

    for candidate in (subject, replace(subject, train=plain(subject.train), validation=plain(subject.validation))):
        inputs = candidate.inputs(2)
        try:
            with torch.no_grad():
                forward(candidate.model, inputs)
            return candidate
        except Exception as error:  # The user's forward may raise anything.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    shapes = ", ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in tree_leaves(inputs))
    raise InputError("\n".join([f"The model cannot take a batch of the data, {shapes}: {cause}", *hints[:1]]))


def _identity(
    config: Config, source: str | None, model: nn.Module, data: Data, reward: Reward | None
) -> dict[str, str]:
    values = {
        **{key: getattr(config, key) for key in ("seed", "task", "metric", "pretrain")},
        **{f"goal.{key}": value for key, value in config.goal.model_dump(exclude={"reward"}).items()},
        **{f"target.{key}": value for key, value in config.target.model_dump().items()},
        **{f"methods.{key}": value for key, value in config.methods.model_dump().items()},
        **{f"train.{key}": value for key, value in config.train.model_dump(exclude={"workers", "backend"}).items()},
        **{f"space.{key}": value for key, value in (config.space.model_dump() if config.space else {}).items()},
        **{dimension.name: dimension for dimension in config.hyperparameters()},
        "model.source": source and code_digest(source),
        "model.weights": weights_digest(model),
        "data": data.digest,
        "goal.reward": code_digest(config.goal.reward) if config.goal.reward else reward and function_digest(reward),
    }
    return {key: str(value) for key, value in values.items()}
