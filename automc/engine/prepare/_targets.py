"""Fits the task to the model and the data, and gives data without labels the original's answers as its targets."""

from dataclasses import replace
from functools import partial

import torch

from automc.config import Config
from automc.core import InputError
from automc.data import Data, Split, require_memory
from automc.engine.trial._workload import ModelAndData
from automc.models import predict
from automc.tasks import Task


def with_targets(config: Config, task: Task, original: ModelAndData, data: Data) -> tuple[ModelAndData, Data]:
    _check_training(config, task, original)
    task.setup(original.model, original.inputs(2))
    with torch.enable_grad():
        outputs = predict(original.model, original.inputs(2))
    if not outputs or any(output.shape[:1] != (2,) for output in outputs):
        raise InputError(
            f"Each of the model's outputs needs a row for each example, but for two they are "
            f"{[list(output.shape) for output in outputs]}. Wrap it in a module that puts the batch axis first"
        )
    # The baseline's are kept, beside each trial's own.
    kept = len(original.validation) * sum(output[0].nbytes for output in outputs)
    require_memory(2 * kept, "That is for the model's outputs on the validation set; use a smaller one.")
    if config.data.unlabelled:
        task.check(outputs, task.answers(outputs).detach(), 0)
        # This is what tells logits from probabilities, and so what the answers are.
        task.adapt(outputs, task.answers(outputs).detach())

        def answered(split: Split) -> Split:
            with torch.no_grad():
                laid_out = replace(split, channels_last=original.train.channels_last)
                found = laid_out.answered_by(partial(predict, original.model))
            return replace(split, labels=task.answers(found).numpy())

        original = replace(original, validation=answered(original.validation))
        data = replace(data, validation=original.validation, test=data.test and answered(data.test))
    for split in (data.train, data.validation, data.test):
        if split and split.labelled:
            task.check(outputs, split.targets, len(data.classes))
    task.adapt(outputs, data.validation.targets)
    return original, data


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
