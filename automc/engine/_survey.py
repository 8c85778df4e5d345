"""Finds what can be compressed, and measures each choice's cost and sensitivity. Measurements are cached."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import ModelProto

from automc.core import Choice
from automc.engine._baseline import Measured
from automc.engine._inputs import Inputs
from automc.engine._scoring import predict
from automc.engine._workload import Baseline, Workload, spread_rows
from automc.graph import analyse
from automc.policies import RANKINGS, Pruner, Ranking
from automc.reward import Goal
from automc.runtimes import Session, calibrate, export_float, hardware, quantize, serialise, time_in_turn
from automc.search_spaces import (
    CostModel,
    Damage,
    LatencyModel,
    LatencyTable,
    Menu,
    Sensitivities,
    build_menu,
    measure_latencies,
    measure_sensitivities,
    useless_widths,
)
from automc.store import Cache

# Repair and estimates take as many examples as these amounts of work allow.
_SAMPLE_MACS, _SAMPLE_SIZES = 8e9, (32, 1024)
_ESTIMATE_MACS, _FEWEST_FOR_AN_ESTIMATE = 2.5e10, 256
_FAITHFUL_DIVERGENCE = 0.01


@dataclass(frozen=True)
class Survey:
    workload: Workload
    menu: Menu
    costs: CostModel
    damage: Damage


@dataclass(frozen=True)
class _Rankings:
    groups: dict[str, Ranking]


def find_menu(inputs: Inputs, measured: Measured) -> Menu:
    goal = Goal(inputs.config.goal, measured.metrics, inputs.reward)
    return build_menu(analyse(inputs.subject.model, inputs.subject.inputs(2)), inputs.config.space, goal.costs)


def survey(inputs: Inputs, measured: Measured, menu: Menu, out_of_time: Callable[[], bool]) -> Survey:
    config, subject, macs = inputs.config, inputs.subject, max(measured.metrics.macs, 1)
    sample_size = min(int(np.clip(_SAMPLE_MACS / macs, *_SAMPLE_SIZES)), len(subject.train))
    sample = subject.inputs(sample_size)
    cache, content = Cache(), [inputs.identity[key] for key in ("model.source", "model.weights", "data")]
    content += [repr((config.data.image.size, menu.structure.layers))]

    int8 = _in_int8(measured.graph, menu, subject.inputs(16))
    batch = subject.inputs(config.target.batch_size)
    files = [(Session(file, config.target.threads), batch) for file in (measured.baseline.file, int8)]
    float_ms, int8_ms = time_in_turn(files, min(max(0.003 * config.search.time, 0.5), 2.0))
    costs = CostModel(menu, measured.metrics, None)
    if menu.knobs and "latency_ms" in Goal(config.goal, measured.metrics, inputs.reward).costs:
        key = [repr((menu.structure.layers, menu.knobs)), hardware(), repr(config.target)]
        table = cache.fetch(
            LatencyTable, key, lambda: measure_latencies(menu, config.target.batch_size, config.target.threads)
        )
        costs = CostModel(menu, measured.metrics, LatencyModel(menu, table, float_ms, int8_ms))
        if Goal(config.goal, measured.metrics, inputs.reward).costs == ("latency_ms",):
            menu = menu.without(useless_widths(menu, costs))

    def rank(method: str) -> dict[str, Ranking]:
        def compute() -> _Rankings:
            return _Rankings(RANKINGS[method](subject.model, menu.structure, sample))

        return cache.fetch(_Rankings, [*content, method], compute).groups if any(k.group for k in menu.knobs) else {}

    searched = (each for each in config.hyperparameters() if each.name == "methods.prune" and isinstance(each, Choice))
    rankings = {method: rank(method) for method in next((each.options for each in searched), [config.methods.prune])}

    def probe() -> Sensitivities:
        pruner, order = Pruner(subject.model, menu.structure, sample), rankings[config.methods.prune]
        return measure_sensitivities(menu, subject.model, pruner, order, inputs.task, sample, out_of_time)

    key = [*content, config.methods.prune, repr(menu.knobs)]
    shares = cache.fetch(Sensitivities, key, probe, lambda found: found.complete).divergences if menu.knobs else {}

    # Without compression the aim is to do better than the original, not to stay close to it.
    baseline, features = measured.baseline, menu.structure.features if config.space else {}
    workload = Workload(
        config=config,
        task=inputs.task,
        subject=subject,
        source=inputs.source,
        baseline=measured.baseline,
        int8=int8,
        int8_speedup=float_ms / int8_ms,
        teacher=_teacher(inputs, baseline, menu, features, int8_ms < 0.9 * float_ms) if baseline.pretrained else None,
        features=features,
        rankings=rankings,
        sample_size=sample_size,
        estimate_size=max(_FEWEST_FOR_AN_ESTIMATE, int(_ESTIMATE_MACS / macs)),
        preprocessing=inputs.data.preprocessing,
        classes=inputs.data.classes,
    )
    return Survey(workload, menu, costs, Damage(shares))


def _in_int8(graph: ModelProto, menu: Menu, sample: Any) -> bytes:
    layers = menu.shape(menu.fullest(int8=True)).int8 or menu.structure.layers.keys()
    ranges = calibrate(graph, layers, sample, torch.get_num_threads())
    return serialise(quantize(graph, layers, ranges))


def _teacher(inputs: Inputs, baseline: Baseline, menu: Menu, features: Iterable[str], try_int8: bool) -> bytes:
    subject = inputs.subject
    graph = export_float(subject.model, subject.inputs(inputs.config.target.batch_size), baseline.free_batch, features)
    if try_int8:
        file, rows = _in_int8(graph, menu, subject.inputs(64)), spread_rows(subject.validation, 128)
        outputs = predict(Session(file, torch.get_num_threads()), subject.validation, rows)[: len(baseline.outputs)]
        if inputs.task.divergence(outputs, [output[rows] for output in baseline.outputs]) < _FAITHFUL_DIVERGENCE:
            return file
    return serialise(graph)
