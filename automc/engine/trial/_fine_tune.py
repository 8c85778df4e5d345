"""Runs the training loop for a trial: in its own process, or on Ray Train's workers."""

import math
import time
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.config import Config
from automc.core import Feature, PruningPlan
from automc.engine.planning import Placement, TrialRequest
from automc.engine.trial._training_settings import (
    autocast_dtype_of,
    device_of,
    held_out_errors,
    limits_of,
    recipe_of,
    validator,
)
from automc.engine.trial._workload import ModelAndData, TrainingSetup, Workload
from automc.graph import count_macs
from automc.models import forward, load_weights, save_weights
from automc.policies.methods import hooks_for_training
from automc.policies.quantization import quantized_layers
from automc.runtimes import Session
from automc.trainers import Recipe, Report, Teacher, Workers, reports_from_workers, train

# However late it is, a trial takes a few steps.
_LEAST_SECONDS = 0.5
# PyTorch is slower than the runtime that scored the baseline.
_VALIDATION_TO_SCORING = 2.0
# Of a fine-tune's time, for each of the two looks at held-out examples.
_HELD_OUT_SHARE = 0.01
# A few layers cannot match a deep encoder's every token. At the full weight, DistilBERT ended further from its answers.
_TEXT_FEATURE_WEIGHT = 0.1
# An encoder that has lost less than this share of its MACs has more to forget than to learn, and takes shorter steps.
# One that has lost more has most to learn anew, and its steps grow as it shrinks, down to an eighth.
_DEEP_CUT, _LEAST_SHARE_OF_THE_RATE, _LEAST_MACS_LEFT = 0.5, 0.25, 0.125
# A wide one starts from a refit so close that the full rate ruins it: halved, BERT gained at 1e-5 and lost at 3e-5.
_DEEP_WIDE_CUT, _WIDE_RATE_POWER, _LEAST_WIDE_SHARE = 0.8, 5, 0.04
_COARSE_BITS = 3


class FineTuner:
    """Fine-tunes the trials' models on one worker."""

    def __init__(self, workload: Workload, placement: Placement, fetch: Callable[[], Workload] | None = None) -> None:
        """`fetch` gives the workload on another node."""
        self._workload, self._placement, self._fetch = workload, placement, fetch
        self.cores = placement.cores
        self.can_stop = not placement.train_workers and not workload.task.own_training
        """Whether training pauses at each report."""
        self._teacher: Teacher | None = None
        self._autocast_dtype: torch.dtype | None = None
        self._chose_autocast_dtype = False

    @cached_property
    def _device(self) -> str:
        """The device to train on.

        Only asked where training happens: a trial that starts workers may itself be on a node without a GPU.
        """
        return device_of(self._workload.config) if self._placement.gpus else "cpu"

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
        assert workload.training
        config = workload.config.fixed({"train.batch_size": workload.training.batch_size} | overrides)
        original, task = workload.original.resized(overrides), workload.task
        end, baseline = time.monotonic() + seconds, workload.baseline
        teacher = self._the_teacher() if config.methods.distill else None
        recipe = self._recipe(model, plan, config, original, workers)

        scoring = _VALIDATION_TO_SCORING * baseline.seconds_per_example / self._placement.threads
        errors = None
        if baseline.pretrained:
            # Without compression, or without a teacher, the score counts, and not the divergence.
            wanted = baseline.outputs if teacher and config.space else None
            affordable = min(_HELD_OUT_SHARE * seconds / scoring, len(original.validation))
            errors = held_out_errors(task, original.validation, wanted, int(affordable), device)
        limits = limits_of(
            config,
            task,
            max(end - time.monotonic(), _LEAST_SECONDS),
            request.epochs * len(original.train) if request.epochs else math.inf,
            len(original.validation) * scoring,
            request.checkpoint.progress if request.checkpoint else 0.0,
        )
        limits = replace(limits, start=request.examples, checkpoints=request.fidelity == "long" and not request.rival)
        validate = validator(task, original.validation, device)
        split = original.train
        # A student with more weights than there are rows would learn them by heart. A smaller one has none to spare.
        if teacher and workload.training.is_table_mlp and sum(map(Tensor.numel, model.parameters())) > len(split):
            split = replace(split, mixes_columns=True)
        return train(model, split, task, teacher, recipe, limits, validate, errors)

    def _recipe(self, model: nn.Module, plan: PruningPlan, config: Config, data: ModelAndData, workers: int) -> Recipe:
        workload, setup = self._workload, self._workload.training
        assert setup
        recipe = recipe_of(config, setup.optimizer, setup.lr_scale)
        if not self._chose_autocast_dtype and not workload.task.own_training:
            count = min(recipe.batch_size // workers // recipe.accumulate, workload.sample_size // 2 + 2)
            self._autocast_dtype = autocast_dtype_of(config, model, data.inputs(max(count, 2)), self._device)
            self._chose_autocast_dtype = True
        frozen, has_low_rate = _freezes_norms(model, setup) and config.methods.distill, setup.lr_scale < 1
        kept = {module: feature.kept(plan) for module, feature in setup.features.items()}
        channel_axis = next((feature.axis for feature in setup.features.values()), 1)
        distillation = replace(recipe.distillation, features=kept, channel_axis=channel_axis)
        if setup.is_text_encoder and config.methods.distill:
            distillation = replace(distillation, feature_weight=_TEXT_FEATURE_WEIGHT * distillation.feature_weight)
            recipe = replace(recipe, frozen_tables=True)
            if workload.config.train.lr is None:
                cut = 1 - count_macs(model, data.timed(2)) / max(workload.baseline.metrics.macs, 1)
                recipe = replace(recipe, lr=recipe.lr * _share_of_the_rate(cut, bool(workload.wide_sample_size)))
        return replace(
            recipe,
            # Each of several workers needs two examples for its batch norms.
            batch_size=max(recipe.batch_size, 2 * workers) if workers > 1 else recipe.batch_size,
            distillation=distillation,
            half=self._autocast_dtype,
            hooks=hooks_for_training(model),
            device=self._device,
            frozen_norms=frozen,
            # It blurs what the teacher shows, takes a third of a transformer's time, and swamps a narrowed MLP.
            dropout=not ((has_low_rate or setup.is_table_mlp) and setup.teacher and config.methods.distill),
            probes_rate=frozen and not has_low_rate and workload.config.train.lr is None,
            pretrained=workload.baseline.pretrained,
        )

    def _the_teacher(self) -> Teacher | None:
        workload = self._workload
        setup = workload.training
        if setup and setup.teacher and self._teacher is None:
            split, maps = workload.original.train, len(setup.features)
            if self._device == "cpu":
                self._teacher = Teacher(Session(setup.teacher, self._placement.threads), split, setup.memory, maps)
            else:
                # A GPU answers sooner than a cache on the CPU could.
                self._teacher = Teacher(
                    _OnDevice(workload.original.model, setup.features, self._device), split, 0, maps
                )
        return self._teacher


def _freezes_norms(model: nn.Module, setup: TrainingSetup) -> bool:
    bits = [layer.quantizer.layer.bits for layer in quantized_layers(model).values()]
    # Coarse rounding shifts a channel's mean and scale at every step, which a batch's own statistics take out.
    needs_statistics = any(each <= _COARSE_BITS for each in bits) and setup.norms_fit_augmented_data
    return setup.frozen_norms and not needs_statistics


def _share_of_the_rate(cut: float, is_wide: bool) -> float:
    """The learning rate's factor for a text encoder that has lost this share of its MACs."""
    if is_wide:
        return min(max((cut / _DEEP_WIDE_CUT) ** _WIDE_RATE_POWER, _LEAST_WIDE_SHARE), 1.0)
    if cut < _DEEP_CUT:
        return max(cut / _DEEP_CUT, _LEAST_SHARE_OF_THE_RATE)
    return (1 - _DEEP_CUT) / max(1 - cut, _LEAST_MACS_LEFT)


class _OnDevice:
    """The original, as a teacher that keeps up with a student on a GPU."""

    def __init__(self, model: nn.Module, features: dict[str, Feature], device: str) -> None:
        # With its index, since batches are made in a thread that has another current device.
        self._device = torch.empty(0, device=device).device
        self._model, self._features = deepcopy(model).to(self._device), features

    @torch.no_grad()
    def predict(self, inputs: Any) -> list[Tensor]:
        moved = tree_map(lambda tensor: tensor.to(self._device), inputs)
        return forward(self._model, moved, self._features)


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
