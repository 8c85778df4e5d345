"""Fits the task to the model and the data, and gives data without labels the original's answers as its targets."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn

from automc.config import Config, ModelConfig, load_code
from automc.core import CustomTask, InputError
from automc.data import Data, Split
from automc.engine._workload import Subject
from automc.models import answer, is_detector
from automc.tasks import AGREEMENT, TASKS, Custom, DecodedDetection, Task, TorchvisionDetection


def load_custom_task(config: Config, given: object) -> CustomTask | None:
    found = load_code(config.task, "task") if given is None and ":" in config.task else given
    if found is None:
        return None
    if not issubclass(found if isinstance(found, type) else type(found), CustomTask):
        raise InputError(f"task: {getattr(found, '__name__', found)!r:.60} does not extend automc.Task")
    if config.metric or config.data.unlabelled:
        raise InputError("task: a task of your own has its own metric, so leave out `metric` and data.label=none")
    try:
        return found() if isinstance(found, type) else found
    except Exception as error:
        raise InputError(f"task: making a {found.__name__} raised {type(error).__name__}: {error}") from error


def choose_task(config: Config, model: nn.Module, custom: CustomTask | None) -> Task:
    metric = AGREEMENT if config.data.unlabelled else config.metric
    if is_detector(model):
        if custom or config.task != "detection":
            raise InputError("The model is one of torchvision's detectors, so set `task: detection`")
        if any(each.name == "data.image.size" for each in config.hyperparameters()):
            raise InputError("data.image.size cannot be searched for a detector that resizes its own input")
        return TorchvisionDetection(metric)
    if custom:
        return Custom(custom, config.train.batch_size)
    if config.task != "detection":
        return TASKS[config.task](metric)
    settings = config.model or ModelConfig()
    return DecodedDetection(
        metric, load_code(settings.decode, "model.decode") if settings.decode else None, settings.nms_iou
    )


def with_targets(config: Config, task: Task, subject: Subject, data: Data) -> tuple[Subject, Data]:
    _check_training(config, task, subject)
    task.meet(subject.model, subject.inputs(2))
    with torch.enable_grad():
        outputs = answer(subject.model, subject.inputs(2))
    if not outputs or outputs[0].ndim == 0:
        raise InputError("The model's output holds no tensor with a row for each example")
    if config.data.unlabelled:
        task.check(outputs, task.answers(outputs).detach(), 0)
        # This is what tells logits from probabilities, and so what the answers are.
        task.adapt(outputs, task.answers(outputs).detach())

        def answered(split: Split) -> Split:
            with torch.no_grad():
                laid_out = replace(split, channels_last=subject.train.channels_last)
                found = laid_out.answered_by(partial(answer, subject.model))
            return replace(split, labels=task.answers(found).numpy())

        subject = replace(subject, validation=answered(subject.validation))
        data = replace(data, validation=subject.validation, test=data.test and answered(data.test))
    for split in (data.train, data.validation, data.test):
        if split and split.labelled:
            task.check(outputs, split.targets, len(data.classes))
    task.adapt(outputs, data.validation.targets)
    return subject, data


def why_only_imitation(task: Task, subject: Subject) -> str | None:
    if not subject.train.labelled:
        return "The training data has no labels"
    return None if task.learns_from_labels else "The task has no loss"


def _check_training(config: Config, task: Task, subject: Subject) -> None:
    if (reason := why_only_imitation(task, subject)) and config.pretrain:
        raise InputError(f"{reason}, so `pretrain` has nothing to learn from")
    if reason and config.train.epochs != 0 and not config.always_distils:
        raise InputError(f"{reason}, so methods.distill must be true")
    if task.own_training and config.train.workers not in ("auto", 1):
        raise InputError("train.workers: a task's own `train` runs on one worker")
