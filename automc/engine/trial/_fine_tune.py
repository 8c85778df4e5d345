"""Runs the training loop for a trial: in its own process, or on Ray Train's workers."""

import math
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.core import PruningPlan
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.trial._training_settings import device_of, limits_of, recipe_of, validator
from automc.engine.trial._workload import Workload
from automc.models import forward, load_weights, save_weights
from automc.policies import training_hooks
from automc.runtimes import Session
from automc.trainers import Distillation, Report, Teacher, Workers, choose_half, reports_from_workers, train

# However late it is, a trial takes a few steps.
_LEAST_SECONDS = 0.5
# PyTorch is slower than the runtime that scored the baseline.
_VALIDATION_TO_SCORING = 2.0


class FineTuner:
    def __init__(self, workload: Workload, placement: Placement, fetch: Callable[[], Workload] | None = None) -> None:
        """`fetch` gives the workload on another node."""
        self._workload, self._placement, self._fetch = workload, placement, fetch
        self.cores = placement.threads * max(placement.train_workers, 1)
        self.can_stop = not placement.train_workers and not workload.task.own_training
        """Whether training pauses at each report."""
        self._device = device_of(workload.config) if placement.gpus else "cpu"
        self._teacher: Teacher | None = None
        self._halves: list[torch.dtype | None] = []

    def run(self, model: nn.Module, surgery: PruningPlan, order: TrialRequest, seconds: float) -> Iterator[Report]:
        """Trains the model in place."""
        placement = self._placement
        if not placement.train_workers:
            yield from self._train(model, surgery, order, seconds)
            return
        assert self._fetch
        alone = replace(placement, train_workers=0)
        work = partial(
            _on_a_worker, self._fetch, alone, model, surgery, replace(order, parent=None), time.time() + seconds
        )
        for report in reports_from_workers(
            work, Workers(placement.train_workers, placement.threads, int(placement.gpus))
        ):
            if report.progress == 1:
                load_weights(model, report.weights)
            yield report

    def _train(
        self, model: nn.Module, surgery: PruningPlan, order: TrialRequest, seconds: float, workers: int = 1
    ) -> Iterator[Report]:
        workload, overrides, device = self._workload, order.trial.policy.overrides, self._device
        config, subject, task = workload.config.fixed(overrides), workload.subject.resized(overrides), workload.task
        end = time.monotonic() + seconds
        recipe = recipe_of(config, workload.optimizer, workload.lr_scale)
        if not self._halves and not task.own_training:
            part = recipe.batch_size // workers // recipe.accumulate
            self._halves.append(
                choose_half(model, subject.inputs(min(max(part, 2), workload.sample_size // 2 + 2)), device)
            )
        teacher = self._the_teacher() if config.methods.distill else None
        frozen = workload.frozen_norms and config.methods.distill
        kept = {module: surgery.kept.get(f"{layer}.weight", {}).get(0) for module, layer in workload.features.items()}
        recipe = replace(
            recipe,
            batch_size=max(recipe.batch_size, workers),
            distillation=Distillation(config.methods.temperature, kept),
            half=next(iter(self._halves), None),
            hooks=training_hooks(model),
            device=device,
            frozen_norms=frozen,
            # In a transformer it takes a third of the time, and blurs what the teacher shows.
            dropout=not (teacher and workload.lr_scale < 1),
            probes_rate=frozen and workload.config.train.lr is None,
        )
        scoring = len(subject.validation) * workload.baseline.seconds_per_example / self._placement.threads
        examples = order.epochs * len(subject.train) if order.epochs else math.inf
        left = max(end - time.monotonic(), _LEAST_SECONDS)
        limits = limits_of(config, task, left, examples, _VALIDATION_TO_SCORING * scoring, order.progress)
        limits = replace(limits, start=order.trial.examples, checkpoints=order.trial.fidelity == "long")
        return train(model, subject.train, task, teacher, recipe, limits, validator(task, subject.validation, device))

    def _the_teacher(self) -> Teacher | None:
        workload = self._workload
        if workload.teacher and self._teacher is None:
            on_a_gpu = self._device != "cpu"
            model = (
                _OnDevice(workload, self._device) if on_a_gpu else Session(workload.teacher, self._placement.threads)
            )
            self._teacher = Teacher(model, workload.subject.train, workload.memory, len(workload.features))
        return self._teacher


class _OnDevice:
    """The original, as a teacher that keeps up with a student on a GPU."""

    def __init__(self, workload: Workload, device: str) -> None:
        self._model, self._features = deepcopy(workload.subject.model).to(device), workload.features
        self._device = device

    @torch.no_grad()
    def predict(self, inputs: Any) -> list[Tensor]:
        moved = tree_map(lambda tensor: tensor.to(self._device), inputs)
        return [output.cpu() for output in forward(self._model, moved, self._features)]


def _on_a_worker(
    fetch: Callable[[], Workload],
    placement: Placement,
    model: nn.Module,
    surgery: PruningPlan,
    order: TrialRequest,
    end: float,
) -> Iterator[Report]:
    tuner = FineTuner(fetch(), replace(placement, threads=torch.get_num_threads()))
    # Starting the workers has used some of the time. Nodes' clocks may disagree, so the order bounds it too.
    seconds = min(end - time.time(), order.seconds)
    for report in tuner._train(model, surgery, order, seconds, torch.distributed.get_world_size()):
        yield replace(report, weights=save_weights(model)) if report.progress == 1 else report
