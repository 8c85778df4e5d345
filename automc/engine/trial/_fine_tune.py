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

from automc.core import Feature, PruningPlan
from automc.engine.planning import Placement, TrialRequest
from automc.engine.trial._training_settings import device_of, limits_of, recipe_of, validator
from automc.engine.trial._workload import Workload
from automc.models import forward, load_weights, save_weights
from automc.policies.methods import hooks_for_training
from automc.runtimes import Session
from automc.trainers import Distillation, Report, Teacher, Workers, choose_half, reports_from_workers, train

# However late it is, a trial takes a few steps.
_LEAST_SECONDS = 0.5
# PyTorch is slower than the runtime that scored the baseline.
_VALIDATION_TO_SCORING = 2.0


class FineTuner:
    """Fine-tunes the trials' models on one worker."""

    def __init__(self, workload: Workload, placement: Placement, fetch: Callable[[], Workload] | None = None) -> None:
        """`fetch` gives the workload on another node."""
        self._workload, self._placement, self._fetch = workload, placement, fetch
        self.cores = placement.cores
        self.can_stop = not placement.train_workers and not workload.task.own_training
        """Whether training pauses at each report."""
        self._device = device_of(workload.config) if placement.gpus else "cpu"
        self._teacher: Teacher | None = None
        self._halves: list[torch.dtype | None] = []

    def run(self, model: nn.Module, plan: PruningPlan, request: TrialRequest, seconds: float) -> Iterator[Report]:
        """Trains the model in place."""
        placement = self._placement
        if not placement.train_workers:
            yield from self._train(model, plan, request, seconds)
            return
        assert self._fetch
        alone = replace(placement, train_workers=0)
        work = partial(_on_a_worker, self._fetch, alone, model, plan, request, time.time() + seconds)
        for report in reports_from_workers(
            work, Workers(placement.train_workers, placement.threads, int(placement.gpus))
        ):
            if report.progress == 1:
                load_weights(model, report.weights)
            yield report

    def _train(
        self, model: nn.Module, plan: PruningPlan, request: TrialRequest, seconds: float, workers: int = 1
    ) -> Iterator[Report]:
        workload, overrides, device = self._workload, request.policy.overrides, self._device
        config, original, task = workload.config.fixed(overrides), workload.original.resized(overrides), workload.task
        end, setup = time.monotonic() + seconds, workload.training
        assert setup
        recipe = recipe_of(config, setup.optimizer, setup.lr_scale)
        if not self._halves and not task.own_training:
            part = recipe.batch_size // workers // recipe.accumulate
            self._halves.append(
                choose_half(model, original.inputs(min(max(part, 2), workload.sample_size // 2 + 2)), device)
            )
        teacher = self._the_teacher() if config.methods.distill else None
        frozen = setup.frozen_norms and config.methods.distill
        kept = {module: each.kept(plan) if each.axis == 1 else None for module, each in setup.features.items()}
        recipe = replace(
            recipe,
            batch_size=max(recipe.batch_size, workers),
            distillation=Distillation(config.methods.temperature, kept),
            half=next(iter(self._halves), None),
            hooks=hooks_for_training(model),
            device=device,
            frozen_norms=frozen,
            # In a transformer it takes a third of the time, and blurs what the teacher shows.
            dropout=not (teacher and setup.lr_scale < 1),
            probes_rate=frozen and workload.config.train.lr is None,
        )
        scoring = len(original.validation) * workload.baseline.seconds_per_example / self._placement.threads
        examples = request.epochs * len(original.train) if request.epochs else math.inf
        left = max(end - time.monotonic(), _LEAST_SECONDS)
        limits = limits_of(
            config,
            task,
            left,
            examples,
            _VALIDATION_TO_SCORING * scoring,
            request.checkpoint.progress if request.checkpoint else 0.0,
        )
        limits = replace(limits, start=request.examples, checkpoints=request.fidelity == "long")
        return train(model, original.train, task, teacher, recipe, limits, validator(task, original.validation, device))

    def _the_teacher(self) -> Teacher | None:
        workload = self._workload
        setup = workload.training
        if setup and setup.teacher and self._teacher is None:
            on_a_gpu = self._device != "cpu"
            model = (
                _OnDevice(workload.original.model, setup.features, self._device)
                if on_a_gpu
                else Session(setup.teacher, self._placement.threads)
            )
            self._teacher = Teacher(model, workload.original.train, setup.memory, len(setup.features))
        return self._teacher


class _OnDevice:
    """The original, as a teacher that keeps up with a student on a GPU."""

    def __init__(self, model: nn.Module, features: dict[str, Feature], device: str) -> None:
        self._model, self._features = deepcopy(model).to(device), features
        self._device = device

    @torch.no_grad()
    def predict(self, inputs: Any) -> list[Tensor]:
        moved = tree_map(lambda tensor: tensor.to(self._device), inputs)
        return [output.cpu() for output in forward(self._model, moved, self._features)]


def _on_a_worker(
    fetch: Callable[[], Workload],
    placement: Placement,
    model: nn.Module,
    plan: PruningPlan,
    request: TrialRequest,
    end: float,
) -> Iterator[Report]:
    tuner = FineTuner(fetch(), replace(placement, threads=torch.get_num_threads()))
    # Starting the workers has used some of the time. Nodes' clocks may disagree, so the request bounds it too.
    seconds = min(end - time.time(), request.seconds)
    for report in tuner._train(model, plan, request, seconds, torch.distributed.get_world_size()):
        yield replace(report, weights=save_weights(model)) if report.progress == 1 else report
