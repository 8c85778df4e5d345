"""Measures each choice's cost and sensitivity. Measurements are cached."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from torch import nn
from torch.utils._pytree import tree_leaves

from automc.core import Policy
from automc.data import spread_rows
from automc.engine._clock import Clock
from automc.engine.prepare._baseline import BaselineResult
from automc.engine.prepare._inputs import Inputs
from automc.engine.prepare._references import in_int8, teacher_file
from automc.engine.prepare._space import method_options
from automc.engine.trial._training_settings import optimizer_of
from automc.engine.trial._workload import Workload
from automc.models import weights_digest
from automc.policies import Pruner, Ranking
from automc.runtimes import LatencyTimer, Session
from automc.search_spaces import (
    CompressionSpace,
    CostModel,
    DivergenceModel,
    LatencyModel,
    LatencyTable,
    Sensitivities,
    measure_latencies,
    measure_sensitivities,
    useless_widths,
)
from automc.store import Cache
from automc.trainers import Teacher, should_freeze_bn

# The larger the model, the fewer examples a repair and an estimate take.
_SAMPLE_AT_ONE_MAC, _SAMPLE_SIZES = 1.2e6, (32, 1024)
_ESTIMATE_MACS, _FEWEST_FOR_AN_ESTIMATE = 2.5e10, 256
# The most that each may take of the time that is left.
_TABLE_SHARE, _SENSITIVITY_SHARE = 0.05, 0.12
_ROWS_TO_TRUST = 2
"""For each unknown of a layer's refit."""
# A pretrained transformer is ruined by the learning rates that suit other networks.
_TRANSFORMER_RATES = 0.1
_WORKER_BYTES = 1.2e9
# The original, its file and sessions, the student, its gradients and the optimizer's state.
_MODEL_COPIES = 16
# Each layer's output, as it is kept again after its normalisation and its activation.
_BYTES_FOR_AN_ACTIVATION = 12


@dataclass(frozen=True)
class ModelProfile:
    workload: Workload
    menu: CompressionSpace
    costs: CostModel
    damage: DivergenceModel
    useless: set[tuple[str, int]]
    """Options that are not worth a trial. They stay on the menu, which must be the same on resume."""
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _Rankings:
    groups: dict[str, Ranking]


def survey(
    inputs: Inputs,
    measured: BaselineResult,
    menu: CompressionSpace,
    clock: Clock,
    timer: LatencyTimer,
    applied: Policy | None = None,
) -> ModelProfile:
    """A policy that is `applied` comes with a menu that has no knobs."""
    config, subject, baseline, goal = inputs.config, inputs.subject, measured.baseline, measured.goal
    macs = max(goal.baseline.macs, 1)
    sample_size = min(int(np.clip(_SAMPLE_AT_ONE_MAC / macs**0.5, *_SAMPLE_SIZES)), len(subject.train))
    sample = subject.inputs(sample_size)

    quantized = (applied or menu.policy(menu.fullest(int8=True))).int8
    int8 = in_int8(measured.graph, quantized, subject.inputs(16))
    files = [(file, subject.timed(config.target.batch_size)) for file in (baseline.file, int8)]
    float_ms, int8_ms = (each.ms for each in timer.in_turn(files, min(max(0.003 * config.search.time, 0.5), 2.0)))
    table = None
    if menu.knobs and "latency_ms" in goal.costs:
        table = _latency_table(inputs, menu, timer, clock.timer(_TABLE_SHARE))
    # The table is always ONNX Runtime's. For another target it is only a guide to where the time goes.
    own_table = config.target.runtime == "onnxruntime" and not config.target.command
    latency = LatencyModel(menu, table, float_ms, int8_ms, rescale=not own_table) if table else None
    costs = CostModel(menu, goal.baseline, latency)

    narrowed = applied and any(
        layer.channels < menu.structure.layers[name].outputs for name, layer in applied.layers.items()
    )
    prunes = narrowed or any(knob.group for knob in menu.knobs)
    rankings = {
        method: _ranking(inputs, menu, method, sample_size) if prunes else {}
        for method in method_options(config, "prune")
    }
    found = _sensitivities(inputs, menu, rankings[config.methods.prune], sample, clock.timer(_SENSITIVITY_SHARE))
    hurried = not found.complete or (table and not table.complete)

    # Without compression the aim is to do better than the original, not to stay close to it.
    features = menu.structure.features if config.space else {}
    teaches = baseline.pretrained and config.train.epochs != 0 and not inputs.task.own_training
    teacher = (
        teacher_file(inputs, baseline, features, quantized if int8_ms < 0.9 * float_ms else ()) if teaches else None
    )
    part = config.train.batch_size // config.train.accumulate
    workload = Workload(
        config=config,
        task=inputs.task,
        subject=subject,
        source=inputs.source,
        baseline=baseline,
        int8=int8,
        int8_speedup=float_ms / int8_ms,
        teacher=teacher,
        features=features,
        optimizer=optimizer_of(config, subject.model, macs),
        lr_scale=_TRANSFORMER_RATES if baseline.pretrained and _is_like_a_transformer(inputs, menu) else 1.0,
        frozen_norms=teaches and should_freeze_bn(subject.model, subject.inputs(max(min(part, sample_size), 2))),
        rankings=rankings,
        sample_size=sample_size,
        estimate_size=max(_FEWEST_FOR_AN_ESTIMATE, int(_ESTIMATE_MACS / macs)),
        preprocessing=inputs.data.preprocessing,
        classes=inputs.data.classes,
        tokenizer=inputs.tokenizer,
        hardware=measured.hardware,
        memory=inputs.data.memory,
        disk_cache=inputs.data.disk_cache,
        trial_bytes=_trial_bytes(inputs, menu, len(baseline.file), teacher),
    )
    useless = useless_widths(menu, costs) if table and own_table and goal.costs == ("latency_ms",) else set()
    warning = "There was no time to measure every choice, so some were inferred. A longer search.time would help."
    return ModelProfile(
        workload, menu, costs, DivergenceModel(found.divergences), useless, (warning,) if hurried else ()
    )


def _trial_bytes(inputs: Inputs, menu: CompressionSpace, model_bytes: int, teacher: bytes | None) -> int:
    settings = inputs.config.train
    activations = sum(layer.outputs * prod(layer.positions) * layer.repeats for layer in menu.structure.layers.values())
    train, maps = inputs.subject.train, len(menu.structure.features) if inputs.config.space else 0
    remembered = Teacher(Session(teacher), train, inputs.data.memory, maps).nbytes if teacher else 0
    # What comes from cluster.storage is each trial's own, and is there twice while it loads.
    arrays = tree_leaves([train.arrays, inputs.subject.validation.arrays]) if inputs.config.cluster.storage else []
    own = 2 * sum(array.nbytes for array in arrays if isinstance(array, np.ndarray))
    training = _BYTES_FOR_AN_ACTIVATION * activations * settings.batch_size / settings.accumulate
    return int(_WORKER_BYTES + _MODEL_COPIES * model_bytes + training + remembered + own)


def _is_like_a_transformer(inputs: Inputs, menu: CompressionSpace) -> bool:
    """One that `pretrain` made has just shown that it can take the usual rates."""
    norms = any(isinstance(module, nn.LayerNorm | nn.RMSNorm) for module in inputs.subject.model.modules())
    return norms and not inputs.trained_here and any(layer.over_sequence for layer in menu.structure.layers.values())


def _latency_table(
    inputs: Inputs, menu: CompressionSpace, timer: LatencyTimer, out_of_time: Callable[[], bool]
) -> LatencyTable:
    return Cache().fetch(
        LatencyTable,
        [repr((menu.structure.layers, menu.knobs, menu.activation_bits, inputs.config.target)), timer.hardware()],
        lambda: measure_latencies(menu, timer, out_of_time),
        keep=lambda table: table.complete,
    )


def _content(inputs: Inputs, menu: CompressionSpace) -> list[str]:
    digests = [inputs.identity.get(key, "") for key in ("model.source", "model.decode", "task", "data")]
    widths = {name: group.width for name, group in menu.structure.groups.items()}
    shape = repr((inputs.config.data.image.size, menu.structure.layers, widths))
    return [*digests, weights_digest(inputs.subject.model), shape]


def _ranking(inputs: Inputs, menu: CompressionSpace, method: str, examples: int) -> dict[str, Ranking]:
    def rank() -> _Rankings:
        return _Rankings(inputs.subject.rank(method, menu.structure, inputs.task, examples))

    return Cache().fetch(_Rankings, [*_content(inputs, menu), method], rank).groups


def _sensitivities(
    inputs: Inputs, menu: CompressionSpace, rankings: dict[str, Ranking], sample: Any, out_of_time: Callable[[], bool]
) -> Sensitivities:
    def measure() -> Sensitivities:
        model = inputs.subject.model
        pruner = Pruner(model, menu.structure, sample, menu.scheme)
        count, train = len(tree_leaves(sample)[0]), inputs.subject.train
        starved = any(
            count * prod(layer.positions) < _ROWS_TO_TRUST * layer.weights(layer.inputs, 1)
            for layer in menu.structure.layers.values()
            if layer.positions
        )
        others = spread_rows(train, 2 * count)[count:]
        unseen = train.batch(others[: count // 2 + 1])[0] if starved and len(others) else None
        return measure_sensitivities(menu, model, pruner, rankings, inputs.task, sample, unseen, out_of_time)

    key = [*_content(inputs, menu), repr((menu.knobs, menu.scheme, menu.activation_bits)), inputs.config.methods.prune]
    return (
        Cache().fetch(Sensitivities, key, measure, lambda found: found.complete)
        if menu.knobs
        else Sensitivities({}, True)
    )
