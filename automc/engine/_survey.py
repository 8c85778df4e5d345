"""Finds what can be compressed, and measures each choice's cost and sensitivity. Measurements are cached."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from automc.config import Config
from automc.core import Choice, InputError, Policy
from automc.engine._baseline import Measured
from automc.engine._clock import Clock
from automc.engine._inputs import Inputs
from automc.engine._references import in_int8, teacher_file
from automc.engine._workload import Workload, scheme_of
from automc.graph import analyse
from automc.models import weights_digest
from automc.policies import Pruner, Ranking
from automc.runtimes import Session, hardware, time_in_turn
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
from automc.trainers import choose_optimizer

# The larger the model, the fewer examples a repair and an estimate take.
_SAMPLE_AT_ONE_MAC, _SAMPLE_SIZES = 1.2e6, (32, 1024)
_ESTIMATE_MACS, _FEWEST_FOR_AN_ESTIMATE = 2.5e10, 256
# The most that each may take of the time that is left.
_TABLE_SHARE, _SENSITIVITY_SHARE = 0.05, 0.12
# A pretrained transformer is ruined by the learning rates that suit other networks.
_TRANSFORMER_RATES = 0.1


@dataclass(frozen=True)
class Survey:
    workload: Workload
    menu: Menu
    costs: CostModel
    damage: Damage
    useless: set[tuple[str, int]]
    """Options that are not worth a trial. They stay on the menu, which must be the same on resume."""
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class _Rankings:
    groups: dict[str, Ranking]


def find_menu(inputs: Inputs, measured: Measured) -> Menu:
    config = inputs.config
    structure = analyse(inputs.subject.model, inputs.subject.inputs(2))
    schemes = [scheme_of(config.fixed({"methods.sparsity": each})) for each in _options(config, "sparsity")]
    # Where the pattern is searched, a layer may only take the sparsities that every pattern allows.
    scheme = min(schemes, key=lambda each: each.sparsity != "2:4")
    return build_menu(structure, config.space, scheme, measured.goal.costs)


def check_menu(config: Config, menu: Menu) -> None:
    if config.space and not menu.knobs and not config.hyperparameters():
        reasons = [f" {name} stays whole: {reason}." for name, reason in menu.structure.left_whole.items()]
        raise InputError(f"Nothing that `space` allows can help this goal on this model.{''.join(reasons[:1])}")


def survey(inputs: Inputs, measured: Measured, menu: Menu, clock: Clock, applied: Policy | None = None) -> Survey:
    """A policy that is `applied` comes with a menu that has no knobs."""
    config, subject, baseline, goal = inputs.config, inputs.subject, measured.baseline, measured.goal
    macs = max(goal.baseline.macs, 1)
    sample_size = min(int(np.clip(_SAMPLE_AT_ONE_MAC / macs**0.5, *_SAMPLE_SIZES)), len(subject.train))
    sample = subject.inputs(sample_size)

    quantized = (applied or menu.policy(menu.fullest(int8=True))).int8
    int8 = in_int8(measured.graph, quantized, subject.inputs(16))
    batch = subject.inputs(config.target.batch_size)
    files = [(Session(file, config.target.threads), batch) for file in (baseline.file, int8)]
    float_ms, int8_ms = time_in_turn(files, min(max(0.003 * config.search.time, 0.5), 2.0))
    table = _latency_table(inputs, menu, clock.timer(_TABLE_SHARE)) if "latency_ms" in goal.costs else None
    costs = CostModel(menu, goal.baseline, LatencyModel(menu, table, float_ms, int8_ms) if table else None)

    narrowed = applied and any(
        layer.channels < menu.structure.layers[name].outputs for name, layer in applied.layers.items()
    )
    prunes = narrowed or any(knob.group for knob in menu.knobs)
    rankings = {
        method: _ranking(inputs, menu, method, sample_size) if prunes else {} for method in _options(config, "prune")
    }
    found = _sensitivities(inputs, menu, rankings[config.methods.prune], sample, clock.timer(_SENSITIVITY_SHARE))
    hurried = not found.complete or (table and not table.complete)

    # Without compression the aim is to do better than the original, not to stay close to it.
    features = menu.structure.features if config.space else {}
    teaches = baseline.pretrained and config.train.epochs != 0
    optimizer: str = config.train.optimizer
    workload = Workload(
        config=config,
        task=inputs.task,
        subject=subject,
        source=inputs.source,
        baseline=baseline,
        int8=int8,
        int8_speedup=float_ms / int8_ms,
        teacher=teacher_file(inputs, baseline, features, quantized if int8_ms < 0.9 * float_ms else ())
        if teaches
        else None,
        features=features,
        optimizer=choose_optimizer(subject.model, macs, config.train.batch_size) if optimizer == "auto" else optimizer,
        gentleness=_TRANSFORMER_RATES if baseline.pretrained and _is_like_a_transformer(inputs, menu) else 1.0,
        rankings=rankings,
        sample_size=sample_size,
        estimate_size=max(_FEWEST_FOR_AN_ESTIMATE, int(_ESTIMATE_MACS / macs)),
        preprocessing=inputs.data.preprocessing,
        classes=inputs.data.classes,
        tokenizer=inputs.tokenizer,
    )
    useless = useless_widths(menu, costs) if table and goal.costs == ("latency_ms",) else set()
    warning = "There was no time to measure every choice, so some were inferred. A longer search.time would help."
    return Survey(workload, menu, costs, Damage(found.divergences), useless, (warning,) if hurried else ())


def _is_like_a_transformer(inputs: Inputs, menu: Menu) -> bool:
    """One that `pretrain` made has just shown that it can take the usual rates."""
    norms = any(isinstance(module, nn.LayerNorm | nn.RMSNorm) for module in inputs.subject.model.modules())
    return norms and not inputs.trained_here and any(layer.over_sequence for layer in menu.structure.layers.values())


def _latency_table(inputs: Inputs, menu: Menu, out_of_time: Callable[[], bool]) -> LatencyTable | None:
    target = inputs.config.target
    if not menu.knobs:
        return None
    return Cache().fetch(
        LatencyTable,
        [repr((menu.structure.layers, menu.knobs, menu.activation_bits, target)), hardware()],
        lambda: measure_latencies(menu, target.batch_size, target.threads, out_of_time),
        keep=lambda table: table.complete,
    )


def _content(inputs: Inputs, menu: Menu) -> list[str]:
    digests = [inputs.identity[key] for key in ("model.source", "task", "data")]
    widths = {name: group.width for name, group in menu.structure.groups.items()}
    shape = repr((inputs.config.data.image.size, menu.structure.layers, widths))
    return [*digests, weights_digest(inputs.subject.model), shape]


def _options(config: Config, method: str) -> tuple[Any, ...]:
    """The values that a key under `methods` may take."""
    searched = [each for each in config.hyperparameters() if each.name == f"methods.{method}"]
    return searched[0].options if searched and isinstance(searched[0], Choice) else (getattr(config.methods, method),)


def _ranking(inputs: Inputs, menu: Menu, method: str, examples: int) -> dict[str, Ranking]:
    def rank() -> _Rankings:
        return _Rankings(inputs.subject.rank(method, menu.structure, inputs.task, examples))

    return Cache().fetch(_Rankings, [*_content(inputs, menu), method], rank).groups


def _sensitivities(
    inputs: Inputs, menu: Menu, rankings: dict[str, Ranking], sample: Any, out_of_time: Callable[[], bool]
) -> Sensitivities:
    def measure() -> Sensitivities:
        model = inputs.subject.model
        pruner = Pruner(model, menu.structure, sample, menu.scheme)
        return measure_sensitivities(menu, model, pruner, rankings, inputs.task, sample, out_of_time)

    key = [*_content(inputs, menu), repr((menu.knobs, menu.scheme, menu.activation_bits)), inputs.config.methods.prune]
    return (
        Cache().fetch(Sensitivities, key, measure, lambda found: found.complete)
        if menu.knobs
        else Sensitivities({}, True)
    )
