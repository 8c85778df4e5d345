"""Exports, scores and times the untouched model, and checks that a search from it makes sense."""

from dataclasses import dataclass
from time import perf_counter

import torch
from onnx import ModelProto
from torch import Tensor

from automc.core import AutomcError, InputError, Metrics
from automc.engine._inputs import Inputs
from automc.engine._workload import Baseline, Subject
from automc.graph import count_macs, count_params
from automc.models import forward, has_weights
from automc.reward import Goal
from automc.runtimes import Session, export_float, serialise, time_in_turn

_TIMING_SECONDS = 0.5


@dataclass(frozen=True)
class Measured:
    baseline: Baseline
    graph: ModelProto
    goal: Goal
    warnings: tuple[str, ...]


def measure_baseline(inputs: Inputs) -> Measured:
    config, subject, task = inputs.config, inputs.subject, inputs.task
    graph, free_batch = _export(subject, config.target.batch_size)
    file = serialise(graph)
    cores = torch.get_num_threads()
    started = perf_counter()
    outputs = subject.validation.answered_by(Session(file, cores).predict)
    seconds_per_example = (perf_counter() - started) * cores / len(subject.validation)
    score = task.score(outputs, subject.validation.targets)

    pretrained = _is_trained(inputs, outputs, score)
    if not pretrained and not subject.train.labelled:
        raise InputError("The model is untrained, and the training data has no labels to learn from")
    if not pretrained and config.train.epochs == 0 and not config.pretrain:
        raise InputError("The model is untrained, and train.epochs=0 would leave it so")
    session = Session(file, config.target.threads)
    (latency,) = time_in_turn([(session, subject.inputs(config.target.batch_size))], _TIMING_SECONDS)
    metrics = Metrics(
        score, latency, count_macs(subject.model, subject.inputs(2)), count_params(subject.model), len(file)
    )
    goal = Goal(config.goal, metrics, inputs.reward)
    try:
        goal.judge(metrics)
    except AutomcError as error:
        raise InputError(str(error)) from error
    baseline = Baseline(file, free_batch, outputs, pretrained, seconds_per_example)
    return Measured(baseline, graph, goal, _warnings(inputs, pretrained, score))


def _is_trained(inputs: Inputs, outputs: list[Tensor], score: float) -> bool:
    """Refuses a model that should be, and is not."""
    config, model = inputs.config, inputs.config.model
    if config.data.unlabelled:
        return True
    if config.pretrain and not inputs.trained_here:
        return False
    near_chance = inputs.task.near_chance(outputs, inputs.subject.validation.targets)
    if config.space is None and not inputs.trained_here and not (model and has_weights(model)):
        # Random weights can beat chance by luck, so only a model that was passed in is taken at its score.
        return not near_chance and not inputs.source
    if near_chance:
        advice = (
            "Raise pretrain.epochs or search.time, change train.lr, or scale the data"
            if inputs.trained_here
            else "Check model.weights, the order of the labels (data.classes) and the preprocessing (data.image). "
            "A model without weights needs `pretrain`"
        )
        raise InputError(f"The model scores {score:.1f} on the validation set, which is near chance. {advice}")
    return True


def _export(subject: Subject, batch_size: int) -> tuple[ModelProto, bool]:
    """With a free batch axis, if the file then still computes what the model does."""
    # Unlike a sample's, these texts differ in length.
    check = subject.train.batch(torch.arange(batch_size + 2) % len(subject.train))[0]
    with torch.no_grad():
        wanted = forward(subject.model, check)
    for free_batch in (True, False):
        try:
            graph = export_float(subject.model, subject.inputs(batch_size), free_batch)
            for found, output in zip(Session(serialise(graph)).predict(check), wanted, strict=True):
                if found.shape != output.shape or not (found - output).abs().max() <= 0.01 * output.abs().max():
                    raise ValueError("the file's outputs differ from the model's")
            return graph, free_batch
        except Exception as error:  # The exporter and the runtime have many kinds of their own.
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
    raise InputError(f"The model cannot be exported to ONNX: {cause}")


def _warnings(inputs: Inputs, pretrained: bool, score: float) -> tuple[str, ...]:
    warnings = list(inputs.warnings)
    if pretrained and inputs.data.default_split and not (inputs.trained_here or inputs.config.data.unlabelled):
        warnings.append(
            "The validation set is a share of the training data, which the pretrained model has probably seen. "
            "Its scores are then too high; set data.validation."
        )
    examples, allowed = len(inputs.subject.validation), inputs.config.goal.max_drop
    error = inputs.task.standard_error(score, examples)
    if pretrained and allowed is not None and error > allowed:
        warnings.append(
            f"The validation set's standard error, {error:.2f} points on {examples} examples, exceeds "
            f"goal.max_drop ({allowed:g}). Whether the goal is met is then partly luck; use a larger validation set."
        )
    return tuple(warnings)
