"""Ranks the channels, and measures each choice's cost and sensitivity. Each step is bounded in time, and cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import torch

from automc.data import spread_rows, take
from automc.engine.planning import Clock, ModelProfile
from automc.engine.prepare._space import method_options
from automc.engine.prepare._training_setup import searched_hyperparameters
from automc.engine.trial._workload import Workload
from automc.policies import Ranking, by_fisher, measure_fisher
from automc.policies.methods import Sensitivities, SensitivityMeter, measure_sensitivities, softened_divergence
from automc.reward import Goal
from automc.runtimes import LatencyTimer, runtime_of
from automc.search_spaces import CompressionSpace
from automc.store import Cache
from automc.surrogates import CostModel, DivergenceModel, LatencyModel, LatencyTable, measure_latencies
from automc.tracking import Progress

# The most that each may take of the time that is left.
_TABLE_SHARE, _RANKING_SHARE, _SENSITIVITY_SHARE = 0.05, 0.08, 0.12
_FISHER_SHARE, _TOKENS_IN_A_FISHER_BATCH = 0.05, 1024
_ROWS_TO_TRUST = 2
"""For each unknown of a layer's refit."""


@dataclass(frozen=True)
class _Rankings:
    """One pruning method's, as they are cached."""

    groups: dict[str, Ranking]
    complete: bool


class Profiler:
    """Measures one model, or finds the measurements in the cache."""

    def __init__(self, key: Sequence[str], clock: Clock, timer: LatencyTimer, progress: Progress) -> None:
        """`key` names the model and its data."""
        self._key, self._clock, self._timer, self._progress = key, clock, timer, progress
        self.hurried = False
        """Whether time ran out for a step, so that some of its results were inferred."""

    def rankings(self, workload: Workload) -> dict[str, dict[str, Ranking]]:
        """The channel rankings of each pruning method that the search may use."""
        self._progress.phase("Ranking the channels")
        out_of_time = self._clock.deadline(_RANKING_SHARE)
        return {each: self._ranking(workload, each, out_of_time) for each in method_options(workload.config, "prune")}

    def profile(self, workload: Workload, space: CompressionSpace, goal: Goal) -> ModelProfile:
        own_table = runtime_of(workload.config.target).has_own_latency_table
        latency, sensitivities = None, {}
        if space.choices and space.structure.layers and "latency_ms" in goal.costs:
            float_ms = goal.baseline.latency_ms
            int8_ms = float_ms / workload.int8.speedup if workload.int8 else float_ms
            latency = LatencyModel(
                space, self._latency_table(workload, space), float_ms, int8_ms, rescale=not own_table
            )
        if space.choices:
            sensitivities = self._sensitivities(workload, space).divergences
        costs = CostModel(space, goal.baseline, latency)
        chosen = {choice.name for choice in space.choices}
        return ModelProfile(
            space,
            costs,
            DivergenceModel(sensitivities, settings=frozenset(choice.name for choice in space.settings)),
            tuple(each for each in searched_hyperparameters(workload) if each.name not in chosen),
            costs.useless_widths() if latency and own_table and goal.costs == ("latency_ms",) else set(),
        )

    def _ranking(self, workload: Workload, method: str, out_of_time: Callable[[], bool]) -> dict[str, Ranking]:
        def rank() -> _Rankings:
            known = self._by_fisher(workload, out_of_time) if method == "reconstruct" else {}
            groups = workload.original.rank(
                method, workload.structure, workload.task, workload.sample_size, out_of_time, known
            )
            return _Rankings(groups, not out_of_time())

        found = Cache().fetch(_Rankings, [*self._structure_key(workload), method], rank, lambda each: each.complete)
        self.hurried |= not found.complete
        return found.groups

    def _by_fisher(self, workload: Workload, out_of_time: Callable[[], bool]) -> dict[str, Ranking]:
        """For a wide text encoder, whose probes could not afford a sample that its refit needs."""
        if not (count := workload.wide_sample_size):
            return {}
        model, structure, sample = workload.original.model, workload.structure, workload.original.inputs(count)
        parts = min(max(sample["attention_mask"].numel() // _TOKENS_IN_A_FISHER_BATCH, 1), count)
        batches = (take(sample, rows) for rows in torch.arange(count).tensor_split(parts))
        divergence = partial(softened_divergence, workload.task)
        factors = measure_fisher(model, structure, batches, divergence, self._clock.deadline(_FISHER_SHARE))
        return by_fisher(model, structure, factors, out_of_time)

    def _latency_table(self, workload: Workload, space: CompressionSpace) -> LatencyTable:
        self._progress.phase("Timing each layer")
        table = Cache().fetch(
            LatencyTable,
            [repr((space.structure.layers, space.choices, workload.config.target)), workload.baseline.hardware],
            lambda: measure_latencies(space, self._timer.kernels, self._clock.deadline(_TABLE_SHARE)),
            lambda each: each.complete,
        )
        self.hurried |= not table.complete
        return table

    def _sensitivities(self, workload: Workload, space: CompressionSpace) -> Sensitivities:
        self._progress.phase("Measuring each choice's sensitivity")
        method, original, count = workload.config.methods.prune, workload.original, workload.sample_size

        def measure() -> Sensitivities:
            could_be_memorised = any(
                count * prod(layer.positions) < _ROWS_TO_TRUST * layer.weights(layer.inputs, 1)
                for layer in space.structure.layers.values()
                if layer.positions
            )
            others = spread_rows(original.train, 2 * count)[count:]
            unseen = original.train.batch(others[: count // 2 + 1])[0] if could_be_memorised and len(others) else None
            rankings = workload.rankings.get(method, {})
            meter = SensitivityMeter(space, original.model, workload.task, rankings, original.inputs(count), unseen)
            return measure_sensitivities(meter, self._clock.deadline(_SENSITIVITY_SHARE), self._progress.step)

        key = [*self._structure_key(workload), repr((space.choices, space.scheme)), method]
        found = Cache().fetch(Sensitivities, key, measure, lambda each: each.complete and not self.hurried)
        self.hurried |= not found.complete
        return found

    def _structure_key(self, workload: Workload) -> list[str]:
        widths = {name: group.width for name, group in workload.structure.groups.items()}
        return [*self._key, repr(widths), str(workload.wide_sample_size)]
