"""The config's `train` section, as the training loop takes it."""

import math
import socket
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.config import Config
from automc.core import AutomcError, InputError
from automc.data import Split, spread_rows, take
from automc.models import predict
from automc.tasks import Task
from automc.trainers import (
    Distillation,
    HeldOutErrors,
    Recipe,
    TrainLimits,
    Validate,
    choose_autocast_dtype,
    choose_optimizer,
    default_rate,
    pseudovalues,
)

# Softened predictions differ in every example, and not only in the few that are near a boundary.
_HELD_OUT_TEMPERATURE = 4.0
_FEWEST_FOR_A_DIVERGENCE, _FEWEST_FOR_A_SCORE, _MOST_TO_FEWEST = 16, 256, 16


def optimizer_of(config: Config, model: nn.Module, macs: int) -> str:
    """The config's, or what `auto` stands for."""
    settings = config.train
    return choose_optimizer(model, macs, settings.batch_size) if settings.optimizer == "auto" else settings.optimizer


def recipe_of(config: Config, auto_optimizer: str, lr_scale: float = 1.0) -> Recipe:
    """The recipe as far as the config decides it."""
    settings, methods = config.train, config.methods
    optimizer = auto_optimizer if settings.optimizer == "auto" else settings.optimizer
    return Recipe(
        optimizer,
        settings.lr or default_rate(optimizer) * lr_scale,
        settings.weight_decay,
        settings.batch_size,
        Distillation(methods.temperature, feature_weight=methods.feature_weight, label_weight=methods.label_weight),
        config.seed,
        accumulate=settings.accumulate,
        recompute=settings.recompute,
    )


def limits_of(
    config: Config, task: Task, seconds: float, examples: float, validation_seconds: float, progress: float
) -> TrainLimits:
    """A fine-tune's limits, with what is left of `train.stop` after such `progress`."""
    stop, left = config.train.stop, 1 - progress
    every_epoch = stop.score is not None or stop.patience or config.train.epochs != "auto"
    return TrainLimits(
        min(seconds, left * (stop.time or math.inf)),
        min(examples, left * (stop.steps or math.inf) * config.train.batch_size),
        progress=progress,
        score=stop.score,
        patience=stop.patience,
        direction=1 if task.higher_is_better else -1,
        validation_seconds=0.0 if every_epoch else validation_seconds,
    )


def device_of(config: Config) -> str:
    """The device that this process trains on. In a worker, `cuda` is the GPU that Ray gave it."""
    if config.train.device != "cpu" and torch.cuda.is_available():
        return "cuda"
    if config.train.device == "cuda":
        raise InputError(f"train.device is cuda, but torch cannot start CUDA on {socket.gethostname()}")
    return "cpu"


def autocast_dtype_of(config: Config, model: nn.Module, inputs: Any, device: str) -> torch.dtype | None:
    """The type for mixed precision that `train.precision` stands for, or None to train in float32."""
    if config.train.precision == "auto":
        return choose_autocast_dtype(model, inputs, device)
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(config.train.precision)


def validator(task: Task, split: Split, device: str) -> Validate:
    """A model's score on the whole split."""
    return lambda model: task.evaluate(partial(_predict_on, device, model), split)[0]


def held_out_errors(
    task: Task, split: Split, original: list[Tensor] | None, affordable: int, device: str
) -> HeldOutErrors:
    """What a fine-tune must lower, on about as many examples as are `affordable`.

    It is the divergence from the `original` statistics, or without them the score that is lost.
    """
    fewest = _FEWEST_FOR_A_SCORE if original is None else _FEWEST_FOR_A_DIVERGENCE
    rows = spread_rows(split, min(max(affordable, fewest), _MOST_TO_FEWEST * fewest))
    sign = -1 if task.higher_is_better else 1
    wanted = take(split.targets if original is None else original, rows)

    def error(found: list[Tensor], places: Tensor) -> float:
        if original is None:
            return sign * task.score(take(found, places), take(wanted, places))
        return float(task.divergence(take(found, places), take(wanted, places), _HELD_OUT_TEMPERATURE))

    def errors(model: nn.Module) -> list[float]:
        if original is None and not task.can_estimate:
            return [sign * validator(task, split, device)(model)]
        found = task.statistics(partial(_predict_on, device, model), split, rows)
        if len(rows) < len(split):
            # A user's score may be undefined without some fold, as an AUC is without the few positives.
            with suppress(AutomcError):
                return pseudovalues(partial(error, found), len(rows))
        return [error(found, torch.arange(len(rows)))]

    return errors


def _predict_on(device: str, model: nn.Module, inputs: Any) -> list[Tensor]:
    return [output.cpu() for output in predict(model, tree_map(lambda tensor: tensor.to(device), inputs))]
