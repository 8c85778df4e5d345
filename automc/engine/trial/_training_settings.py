"""The config's `train` section, as the training loop takes it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.config import Config
from automc.data import Split
from automc.models import predict
from automc.tasks import Task
from automc.trainers import Distillation, Recipe, TrainLimits, Validate, choose_optimizer, default_rate


def optimizer_of(config: Config, model: nn.Module, macs: int) -> str:
    settings = config.train
    return choose_optimizer(model, macs, settings.batch_size) if settings.optimizer == "auto" else settings.optimizer


def recipe_of(config: Config, auto_optimizer: str, lr_scale: float = 1.0) -> Recipe:
    settings = config.train
    optimizer = auto_optimizer if settings.optimizer == "auto" else settings.optimizer
    return Recipe(
        optimizer,
        settings.lr or default_rate(optimizer) * lr_scale,
        settings.weight_decay,
        settings.batch_size,
        Distillation(config.methods.temperature),
        config.seed,
        accumulate=settings.accumulate,
        recompute=settings.recompute,
    )


def limits_of(
    config: Config, task: Task, seconds: float, examples: float, validation_seconds: float, progress: float
) -> TrainLimits:
    """With what is left of `train.stop`, for a fine-tune that has made such `progress`."""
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
    """That of this process. Ray shows a worker only the GPUs that it was given."""
    return "cuda" if config.train.device != "cpu" and torch.cuda.is_available() else "cpu"


def validator(task: Task, split: Split, device: str) -> Validate:
    def predict_on_device(model: nn.Module, inputs: Any) -> list[Tensor]:
        return [output.cpu() for output in predict(model, tree_map(lambda tensor: tensor.to(device), inputs))]

    return lambda model: task.evaluate(partial(predict_on_device, model), split)[0]
