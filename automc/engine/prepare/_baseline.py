"""Exports, scores and times the untouched model, and checks that a search from it makes sense."""

from dataclasses import dataclass
from time import perf_counter

import torch
from torch import Tensor

from automc.core import AutomcError, InputError, Metrics
from automc.engine.prepare._export import check_on_validation, export_faithfully
from automc.engine.prepare._inputs import Inputs
from automc.engine.prepare._targets import why_only_imitation
from automc.engine.trial._workload import Baseline
from automc.graph import count_macs, count_params
from automc.reward import Goal
from automc.runtimes import LatencyTimer, OnnxGraph, runtime_of

_TIMING_SECONDS = 0.5
_BRIEF_SCORING_SECONDS = 0.5


@dataclass(frozen=True)
class BaselineResult:
    """The baseline, and the goal as it stands against it."""

    baseline: Baseline
    goal: Goal
    standard_error: float
    """0 where it is unknown."""
    warnings: tuple[str, ...]


def measure_baseline(inputs: Inputs, timer: LatencyTimer) -> tuple[BaselineResult, OnnxGraph]:
    """Exports, checks, scores and times the untouched model. Also returns the float graph, for plain int8."""
    config, original, task, target = inputs.config, inputs.original, inputs.task, inputs.config.target
    exported, runtime, cores = export_faithfully(inputs), runtime_of(target), torch.get_num_threads()
    file = exported.file
    runner = runtime.open(file, cores)
    started = perf_counter()
    score, outputs = task.evaluate(runner.predict, original.validation)
    seconds = perf_counter() - started
    if seconds < _BRIEF_SCORING_SECONDS and task.can_estimate:
        # The metric's fixed costs are then most of it, and would make training seem many times slower than it is.
        started = perf_counter()
        task.statistics(runner.predict, original.validation)
        seconds = min(seconds, perf_counter() - started)
    seconds_per_example = seconds * cores / len(original.validation)
    export_warnings = check_on_validation(inputs, exported.branches, runner.predict, outputs)
    del runner  # It holds a copy of the weights, and the timer opens its own.

    pretrained = _is_trained(inputs, outputs, score)
    if not pretrained and (reason := why_only_imitation(task, original)):
        raise InputError(f"{reason}, and the model is untrained: there is nothing to learn from")
    if not pretrained and config.train.epochs == 0 and not config.pretrain:
        raise InputError("The model is untrained, and train.epochs=0 would leave it so")
    (timing,) = timer.in_turn([(file, original.timed_for_report(target.batch_size))], _TIMING_SECONDS)
    macs, size = count_macs(original.model, original.timed(2)), runtime.size_bytes(file)
    metrics = Metrics(score, timing.ms, macs, count_params(original.model), size)
    goal = Goal(config.goal, metrics, inputs.reward, task.higher_is_better, task.out_of_100)
    check_reward(goal)
    baseline = Baseline(
        file, exported.spec, metrics, outputs, pretrained, timer.hardware(), seconds_per_example, exported.seconds
    )
    error_of_score = task.standard_error(outputs, original.validation.targets)
    warnings = exported.warnings + export_warnings + _warnings(inputs, pretrained, goal, error_of_score)
    return BaselineResult(baseline, goal, error_of_score, warnings), exported.graph


def check_reward(goal: Goal) -> None:
    """Raises InputError where the goal's reward fails on the baseline."""
    try:
        goal.judge(goal.baseline)
    except AutomcError as error:
        raise InputError(str(error)) from error


def _is_trained(inputs: Inputs, outputs: list[Tensor], score: float) -> bool:
    """Refuses a model that should be, and is not."""
    config = inputs.config
    if config.data.unlabelled:
        return True
    if config.pretrain and not inputs.trained_here:
        return False
    near_chance = inputs.task.near_chance(outputs, inputs.original.validation.targets)
    if config.space is None and not inputs.trained_here and not inputs.has_weights:
        # Random weights can happen to beat chance, so only a model that was passed in is taken at its score.
        return not near_chance and not inputs.source
    inputs.task.check_labels(outputs, inputs.original.validation.targets)
    if near_chance:
        preprocessing = "data.text" if config.data.text else "data.image"
        advice = (
            "Raise pretrain.epochs or search.time, change train.lr, or scale the data"
            if inputs.trained_here
            else f"Check model.weights, the order of the labels (data.classes) and the inputs ({preprocessing}). "
            "A model without weights needs `pretrain`"
        )
        raise InputError(f"The model scores {score:.1f} on the validation set, which is near chance. {advice}")
    return True


def _warnings(inputs: Inputs, pretrained: bool, goal: Goal, error: float) -> tuple[str, ...]:
    warnings = list(inputs.warnings)
    if pretrained and inputs.data.default_split and not (inputs.trained_here or inputs.config.data.unlabelled):
        warnings.append(
            "The validation set is a share of the training data, which the pretrained model has probably seen. "
            "Its scores are then too high; set data.validation."
        )
    examples, allowed = len(inputs.original.validation), inputs.config.goal.max_drop
    if goal.minimized and not goal.out_of_100 and "max_drop" not in inputs.config.goal.model_fields_set:
        warnings.append(f"goal.max_drop is 1, in the units of {inputs.task.metric}. Set it, if that is too much.")
    if pretrained and allowed is not None and error > allowed:
        warnings.append(
            f"The validation set's standard error, {error:.3g} on {examples} examples, exceeds "
            f"goal.max_drop ({allowed:g}). Whether the goal is met is then partly luck; use a larger validation set."
        )
    return tuple(warnings)
