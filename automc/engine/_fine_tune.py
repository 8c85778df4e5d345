"""Runs the training loop for a trial: in its own process, or on Ray Train's workers."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Surgery
from automc.data import Split
from automc.engine._orders import Order, Placement
from automc.engine._workload import Subject, Workload
from automc.policies import training_hooks
from automc.runtimes import Session
from automc.tasks import Task
from automc.trainers import (
    Distillation,
    Recipe,
    Report,
    Stint,
    Teacher,
    bfloat16_is_faster,
    default_rate,
    run_on_ray_train,
    train,
)

# However late it is, a trial takes a few steps.
_LEAST_SECONDS = 0.5


class FineTuner:
    def __init__(self, workload: Workload, placement: Placement) -> None:
        self._workload, self._placement = workload, placement
        self.cores = placement.threads * max(placement.train_workers, 1)
        self._teacher: Teacher | None = None
        self._bfloat16: bool | None = None

    def run(self, subject: Subject, surgery: Surgery, order: Order, deadline: float) -> Iterator[Report]:
        """Trains the subject's model in place, until `deadline` on the monotonic clock at the latest."""
        workload, overrides = self._workload, order.trial.policy.overrides
        recipe = self._recipe(subject, surgery, overrides)
        teacher = workload.teacher if workload.config.fixed(overrides).methods.distill else None
        examples = order.epochs * len(subject.train) if order.epochs else math.inf
        stint = Stint(max(deadline - time.monotonic(), _LEAST_SECONDS), examples, order.trial.examples)
        if self._placement.train_workers:
            taught = (teacher, workload.subject.train) if teacher else None
            work = partial(
                _on_a_worker, subject.model, subject.train, workload.task, taught, recipe, stint, time.time()
            )
            weights, report = run_on_ray_train(work, self._placement.train_workers, self._placement.threads)
            subject.model.load_state_dict(weights)
            yield report
            return
        if teacher and self._teacher is None:
            self._teacher = Teacher(Session(teacher, self._placement.threads), workload.subject.train)
        yield from train(subject.model, subject.train, workload.task, self._teacher if teacher else None, recipe, stint)

    def _recipe(self, subject: Subject, surgery: Surgery, overrides: Mapping[str, Any]) -> Recipe:
        config = self._workload.config.fixed(overrides)
        settings = config.train
        batch_size = max(settings.batch_size, self._placement.train_workers)
        optimizer = self._workload.optimizer if settings.optimizer == "auto" else settings.optimizer
        if self._bfloat16 is None:
            self._bfloat16 = bfloat16_is_faster(subject.model, subject.inputs(batch_size))
        lr = settings.lr or default_rate(optimizer) * self._workload.gentleness
        kept = {
            module: surgery.kept.get(f"{layer}.weight", {}).get(0) for module, layer in self._workload.features.items()
        }
        distillation = Distillation(config.methods.temperature, kept)
        hooks = training_hooks(subject.model)
        return Recipe(
            optimizer, lr, settings.weight_decay, batch_size, distillation, config.seed, self._bfloat16, hooks
        )


def _on_a_worker(
    model: nn.Module,
    split: Split,
    task: Task,
    taught: tuple[bytes, Split] | None,
    recipe: Recipe,
    stint: Stint,
    sent: float,
) -> tuple[dict[str, Tensor], Report]:
    teacher = Teacher(Session(taught[0], torch.get_num_threads()), taught[1]) if taught else None
    # Starting the workers has used some of the time.
    seconds = min(max(stint.seconds - (time.time() - sent), _LEAST_SECONDS), stint.seconds)
    *_, report = train(model, split, task, teacher, recipe, replace(stint, seconds=seconds))
    return model.state_dict(), report
