"""Loads the user's model, data and reward, and refuses what cannot work."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from automc.config import Config, DataConfig, height_and_width, load_code
from automc.core import Choice, InputError, ModelFile, UserObjects, first_line
from automc.data import Data, Split, load_data
from automc.engine.prepare._identity import identity_of, normalisation_identity
from automc.engine.prepare._model import load_model
from automc.engine.prepare._shapes import with_timed_shapes
from automc.engine.prepare._targets import with_targets
from automc.engine.prepare._task_choice import choose_task, load_custom_task
from automc.engine.prepare._text import text_files, with_text_defaults
from automc.engine.trial._workload import ModelAndData
from automc.models import check_against_source, forward, image_settings, load_tokenizer, weights_digest
from automc.reward import Reward
from automc.tasks import TASKS, Task


@dataclass(frozen=True)
class Inputs:
    """The user's model, data, task and reward, loaded and checked."""

    config: Config
    task: Task
    original: ModelAndData
    source: Callable[..., nn.Module] | None
    """Builds the model from other `model.args`. None for a model that was passed from Python."""
    has_weights: bool
    """Whether a file or a library is known to have supplied all of the model's weights."""
    data: Data
    reward: Reward | None
    identity: dict[str, str]
    """What a resumed search must share with the one before, by config key."""
    warnings: tuple[str, ...]
    files: dict[str, ModelFile]
    """What a deployer needs beside the model, by name."""
    trained_here: bool = False
    """Whether `pretrain` has been done."""


def load_reward(config: Config, given: UserObjects) -> tuple[Config, Reward | None]:
    """The user's own reward, if any, and the config whose objective it replaces."""
    reward = given.reward
    if reward is not None:
        config = config.model_copy(update={"goal": config.goal.with_custom_reward()})
    elif config.goal.reward:
        reward = load_code(config.goal.reward, "goal.reward")
    if reward is not None and not callable(reward):
        raise InputError(f"The reward must be a function of (candidate, baseline), not a {type(reward).__name__}")
    return config, reward


def load_inputs(config: Config, given: UserObjects = UserObjects()) -> Inputs:
    config, reward = load_reward(config, given)
    custom = load_custom_task(config, given.task)
    loaded = load_model(config, given)
    model = loaded.model
    config, text_warnings = with_text_defaults(loaded.config, model, own_task=custom is not None)
    task = choose_task(config, model, custom)
    image_defaults = image_settings(loaded.section, model, config.data.image, preprocess)
    tokenizer = load_tokenizer(config.model, model, config.data) if config.data.text else None
    load = partial(
        load_data,
        seed=config.seed,
        given=given.data,
        target_format=task.target_format,
        image_defaults=image_defaults,
        tokenizer=tokenizer,
    )
    data = _load_data(config, task, load)
    original = _in_a_layout_that_works(ModelAndData(model, data.train, data.validation), data.warnings)
    if loaded.section:
        check_against_source(loaded.section, model, original.inputs(2))
    # The identity is that of the user's own model, so it is taken before the model is rewritten.
    identity = identity_of(config, loaded.section, weights_digest(model), data.digest, reward, custom)
    normalised = loaded.normalised(original.inputs(2))
    original = replace(original, model=normalised.model, normalisation=normalised.normalisation)
    original, data = with_targets(config, task, *with_timed_shapes(config, task, original, data))
    return Inputs(
        config=config,
        task=task,
        original=original,
        source=loaded.source(normalised.normalisation),
        has_weights=loaded.has_weights,
        data=data,
        reward=reward,
        identity=identity | normalisation_identity(normalised.normalisation),
        warnings=normalised.warnings + text_warnings + data.warnings,
        files=text_files(loaded.section, model, tokenizer),
    )


def preprocess(picture: Image, settings: dict[str, Any]) -> Tensor:
    """The input that these values for `data.image` make of a picture."""
    given = {"train": [(picture, 0)], "validation": [(picture, 0)]}
    data = load_data(DataConfig(), 0, TASKS["classification"]().target_format, given, image_defaults=settings)
    return data.validation.sample(1)[0][0]


def _load_data(config: Config, task: Task, load: Callable[[DataConfig], Data]) -> Data:
    """Loads the data. Where the image size is searched, images are decoded at the largest."""
    sizes = config.searched("data.image.size")
    if sizes is None or config.data.image.size is None:
        return load(config.data)
    options = sizes.options if isinstance(sizes, Choice) else (int(sizes.high),)
    heights, widths = zip(*map(height_and_width, options), strict=True)
    largest = max(options) if all(isinstance(each, int) for each in options) else [max(heights), max(widths)]
    data = load(config.fixed({sizes.name: largest}).data)
    # Each size is stretched from the largest, which keeps a crop or a letterbox only at the same proportions.
    keeps_shape = data.preprocessing.get("resize") in ("crop", "letterbox") or task.predicts_boxes
    if keeps_shape and len(set(map(Fraction, heights, widths))) > 1:
        raise InputError(
            "data.image.size: the choices must have the same proportions, for a detector, a crop or a letterbox"
        )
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
