"""Fits the task to the model and the data, and gives data without labels the original's answers as its targets."""

from dataclasses import replace
from functools import partial

import torch

from automc.config import Config
from automc.core import InputError
from automc.data import Data, Split
from automc.engine._workload import Subject
from automc.models import forward
from automc.tasks import AGREEMENT, TASKS, Task


def choose_task(config: Config) -> Task:
    return TASKS[config.task](AGREEMENT if config.data.unlabelled else config.metric)


def with_targets(config: Config, task: Task, subject: Subject, data: Data) -> tuple[Subject, Data]:
    if not subject.train.labelled and config.train.epochs != 0 and not config.always_distils:
        raise InputError("The training data has no labels, so methods.distill must be true")
    with torch.enable_grad():
        outputs = forward(subject.model, subject.inputs(2))
    if not outputs or outputs[0].ndim == 0:
        raise InputError("The model's output holds no tensor with a row for each example")
    if config.data.unlabelled:
        task.check(outputs, task.answers(outputs).detach(), 0)
        # This is what tells logits from probabilities, and so what the answers are.
        task.adapt(outputs, task.answers(outputs).detach())

        def answered(split: Split) -> Split:
            with torch.no_grad():
                laid_out = replace(split, channels_last=subject.train.channels_last)
                found = laid_out.answered_by(partial(forward, subject.model))
            return replace(split, labels=task.answers(found).numpy())

        subject = replace(subject, validation=answered(subject.validation))
        data = replace(data, validation=subject.validation, test=data.test and answered(data.test))
    for split in (data.train, data.validation, data.test):
        if split and split.labelled:
            task.check(outputs, split.targets, len(data.classes))
    task.adapt(outputs, data.validation.targets)
    return subject, data
