"""Loads the user's model, data and reward, and refuses what cannot work."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from automc.config import Config, DataConfig, load_code
from automc.core import Choice, InputError, ModelFile, UserObjects, first_line
from automc.data import Data, Split, load_data
from automc.engine.prepare._identity import identity_of
from automc.engine.prepare._shapes import with_timed_shapes
from automc.engine.prepare._targets import with_targets
from automc.engine.prepare._task_choice import choose_task, load_custom_task
from automc.engine.trial._workload import ModelAndData
from automc.models import (
    as_built,
    build_model,
    forward,
    image_settings,
    input_side,
    is_detector,
    load_source,
    load_tokenizer,
    load_weights_file,
    unwrapped,
)
from automc.reward import Reward
from automc.runtimes import ONNX_SIZE_LIMIT
from automc.tasks import Task


@dataclass(frozen=True)
class Inputs:
    config: Config
    task: Task
    original: ModelAndData
    source: Callable[..., nn.Module] | None
    data: Data
    reward: Reward | None
    identity: dict[str, str]
    """What a resumed search must share with the one before, by config key."""
    warnings: tuple[str, ...]
    files: dict[str, ModelFile]
    """What a deployer needs beside the model, by name."""
    trained_here: bool = False
    """Whether `pretrain` has been done."""


def load_inputs(config: Config, given: UserObjects = UserObjects()) -> Inputs:
    reward = given.reward
    if reward is not None:
        config = config.model_copy(update={"goal": config.goal.with_custom_reward()})
    elif config.goal.reward:
        reward = load_code(config.goal.reward, "goal.reward")
    if reward is not None and not callable(reward):
        raise InputError(f"The reward must be a function of (candidate, baseline), not a {type(reward).__name__}")
    custom = load_custom_task(config, given.task)
    reference = config.model.source if config.model and given.model is None else None
    model = _load_model(config, given.model)
    task = choose_task(config, model, custom)
    image_defaults = {"size": input_side(model), "channels": 3} if is_detector(model) else {}
    if reference and config.model:
        image_defaults |= image_settings(config.model, model)
        config = config.model_copy(update={"model": as_built(config.model, model)})
    tokenizer = load_tokenizer(config.model, model, config.data.max_length) if config.data.text else None
    load = partial(
        load_data,
        seed=config.seed,
        given=given.data,
        target_format=task.target_format,
        image_defaults=image_defaults,
        tokenizer=tokenizer,
    )
    data = _load_data(config, load)
    original = _in_a_layout_that_works(ModelAndData(model, data.train, data.validation), data.warnings)
    original, data = with_targets(config, task, with_timed_shapes(config, original, data), data)
    files = {"tokenizer.json": ModelFile(tokenizer.file())} if tokenizer else {}
    source = load_source(reference) if reference else None
    identity = identity_of(config, reference, model, data, reward, custom)
    return Inputs(config, task, original, source, data, reward, identity, data.warnings, files)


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
        model = unwrapped(given)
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


def _in_a_layout_that_works(original: ModelAndData, hints: tuple[str, ...]) -> ModelAndData:
    def plain(split: Split) -> Split:
        return replace(split, channels_last=False)

    for candidate in (original, replace(original, train=plain(original.train), validation=plain(original.validation))):
        inputs = candidate.inputs(2)
        try:
            with torch.no_grad():
                forward(candidate.model, inputs)
            return candidate
        except Exception as error:  # The user's forward may raise anything.
            cause = first_line(error)
    shapes = ", ".join(f"{tuple(tensor.shape)} {tensor.dtype}" for tensor in tree_leaves(inputs))
    raise InputError("\n".join([f"The model cannot take a batch of the data, {shapes}: {cause}", *hints[:1]]))
