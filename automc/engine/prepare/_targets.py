"""Fits the task to the model and the data, and gives data without labels the original's predictions as its targets."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from automc.config import Config
from automc.core import InputError
from automc.data import Data, require_memory
from automc.engine.trial._workload import ModelAndData
from automc.models import predict
from automc.tasks import Task


def with_targets(config: Config, task: Task, original: ModelAndData, data: Data) -> tuple[ModelAndData, Data]:
    _check_training(config, task, original)
    task.setup(original.model, original.inputs(2))
    with torch.enable_grad():
        outputs = predict(original.model, original.validation.sample(2)[0])
    if not outputs or any(output.shape[:1] != (2,) for output in outputs):
        raise InputError(
            f"Each of the model's outputs needs a row for each example, but for two they are "
            f"{[list(output.shape) for output in outputs]}. Wrap it in a module that puts the batch axis first"
        )
    if config.data.unlabelled:
        original, data = _with_pseudo_labels(task, original, data, outputs)
    for split in (data.train, data.validation, data.test):
        if split and split.labelled:
            task.check(outputs, split.targets, len(data.classes))
    task.adapt(outputs, data.validation.targets)
    if not config.data.unlabelled:
        _require_memory_for_statistics(task, original, outputs, data.validation.sample(2)[1])
    return original, data


def _with_pseudo_labels(
    task: Task, original: ModelAndData, data: Data, outputs: list[Tensor]
) -> tuple[ModelAndData, Data]:
    targets = tree_map_only(Tensor, Tensor.detach, task.pseudo_labels(outputs))
    task.check(outputs, targets, 0)
    # This is what tells logits from probabilities, and so what the pseudo-labels are.
    task.adapt(outputs, targets)
    _require_memory_for_statistics(task, original, outputs, targets)
    with torch.no_grad():
        labels, statistics = task.label(partial(predict, original.model), original.validation)
    # The baseline's check reuses these statistics, and its file labels the test set, so this is the model's only pass.
    validation = replace(original.validation, labels=tree_map_only(Tensor, Tensor.numpy, labels))
    data = replace(data, validation=validation, original_statistics=statistics)
    return replace(original, validation=validation), data


def _require_memory_for_statistics(task: Task, original: ModelAndData, outputs: list[Tensor], targets: Any) -> None:
    statistics = task.reduce([output.detach() for output in outputs], targets)
    size = len(original.validation) * sum(each[0].nbytes for each in statistics)
    # The baseline's are kept, beside each trial's own.
    require_memory(2 * size, "That is for the model's outputs on the validation set; use a smaller one.")


def why_only_imitation(task: Task, original: ModelAndData) -> str | None:
    if not original.train.labelled:
        return "The training data has no labels"
    return None if task.learns_from_labels else "The task has no loss"


def _check_training(config: Config, task: Task, original: ModelAndData) -> None:
    if (reason := why_only_imitation(task, original)) and config.pretrain:
        raise InputError(f"{reason}, so `pretrain` has nothing to learn from")
    if reason and config.train.epochs != 0 and not config.always_distils:
        raise InputError(f"{reason}, so methods.distill must be true")
    if task.own_training and config.train.workers not in ("auto", 1):
        raise InputError("train.workers: a task's own `train` runs on one worker")
