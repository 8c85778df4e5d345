"""Ranks the channels, and measures each choice's cost and sensitivity. Each step is bounded in time, and cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod

import torch

from automc.data import spread_rows, take
from automc.engine.planning import Clock, ModelProfile
from automc.engine.prepare._pool import Pool
from automc.engine.prepare._space import method_options
from automc.engine.prepare._training_setup import optional_hyperparameters, searched_hyperparameters
from automc.engine.trial._workload import Workload
from automc.policies import Ranking, by_fisher, measure_fisher
from automc.policies.methods import (
    Probe,
    Sensitivities,
    SensitivityMeter,
    infer_sensitivities,
    measure_probe,
    probes_of,
    softened_divergence,
)
from automc.reward import Goal
from automc.runtimes import LatencyTimer, runtime_of
from automc.search_spaces import CompressionSpace
from automc.store import Cache
from automc.surrogates import CostModel, DivergenceModel, LatencyModel, LatencyTable, measure_latencies
from automc.tracking import Progress

# The most that each may take of the time that is left.
_TABLE_SHARE, _RANKING_SHARE, _SENSITIVITY_SHARE = 0.05, 0.08, 0.12
_FISHER_SHARE, _TOKENS_IN_A_FISHER_BATCH = 0.05, 1024
# Each takes a forward pass, and on a busy cluster the driver has to do them all.
_MOST_RANKING_JOBS = 4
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
        self._key, self._clock, self._progress = key, clock, progress
        self.pool = Pool(timer)
        """Where the measurements are made."""
        self.ran_out_of_time = False
        """Whether time ran out for a step, so that some of its results were inferred."""

    def rankings(self, workload: Workload) -> dict[str, dict[str, Ranking]]:
        """The channel rankings of each pruning method that the search may use."""
        self._progress.phase("Ranking the channels")
        seconds_left = self._countdown(_RANKING_SHARE)
        return {each: self._ranking(workload, each, seconds_left) for each in method_options(workload.config, "prune")}

    def profile(self, workload: Workload, space: CompressionSpace, goal: Goal) -> ModelProfile:
        own_table = runtime_of(workload.config.target).has_own_latency_table
        # The table comes last, when the pool's workers have had time to start.
        sensitivities = self._sensitivities(workload, space).divergences if space.choices else {}
        latency = None
        if space.choices and space.structure.layers and "latency_ms" in goal.costs:
            float_ms = goal.baseline.latency_ms
            int8_ms = float_ms / workload.int8.speedup if workload.int8 else float_ms
            latency = LatencyModel(
                space, self._latency_table(workload, space), float_ms, int8_ms, rescale=not own_table
            )
        costs = CostModel(space, goal.baseline, latency)
        chosen = {choice.name for choice in space.choices}
        return ModelProfile(
            space,
            costs,
            DivergenceModel(sensitivities, settings=frozenset(choice.name for choice in space.settings)),
            tuple(each for each in searched_hyperparameters(workload) if each.name not in chosen),
            costs.useless_widths() if latency and own_table and goal.costs == ("latency_ms",) else set(),
            optional_hyperparameters(workload),
        )

    def _ranking(self, workload: Workload, method: str, seconds_left: Callable[[], float]) -> dict[str, Ranking]:
        def rank() -> _Rankings:
            structure, size = workload.structure, min(self.pool.size, _MOST_RANKING_JOBS)
            groups = self._by_fisher(workload, lambda: seconds_left() < 0) if method == "reconstruct" else {}
            if others := [name for name in structure.groups if name not in groups]:
                ranker = workload.original.ranker(method, structure, workload.task, workload.sample_size)
                jobs = [others[at::size] for at in range(min(size, len(others)))]
                for _, ranked in self.pool.map(ranker, jobs, seconds_left):
                    groups |= ranked
                if late := [name for name in others if name not in groups]:
                    groups |= ranker(late, lambda: True)
            return _Rankings({name: groups[name] for name in structure.groups}, seconds_left() >= 0)

        found = Cache().fetch(_Rankings, [*self._structure_key(workload), method], rank, lambda each: each.complete)
        self.ran_out_of_time |= not found.complete
        return found.groups

    def _by_fisher(self, workload: Workload, out_of_time: Callable[[], bool]) -> dict[str, Ranking]:
        """Fisher rankings for a wide text encoder, whose probes could not afford the sample that its refit needs."""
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

        def measure() -> LatencyTable:
            timers = self.pool.prepare_timers()
            return measure_latencies(space, self.pool.time_kernels, self._clock.deadline(_TABLE_SHARE), timers)

        table = Cache().fetch(
            LatencyTable,
            [repr((space.structure.layers, space.choices, workload.config.target)), workload.baseline.hardware],
            measure,
            lambda each: each.complete,
        )
        self.ran_out_of_time |= not table.complete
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
            probes, seconds_left = probes_of(space), self._countdown(_SENSITIVITY_SHARE)
            measured = {}
            for probe, divergence in self.pool.map(partial(_probe, meter), probes, seconds_left):
                measured[probe.choice.name, probe.option] = divergence
                self._progress.step(len(measured), len(probes))
            return infer_sensitivities(meter, measured)

        key = [*self._structure_key(workload), repr((space.choices, space.scheme)), method]
        found = Cache().fetch(Sensitivities, key, measure, lambda each: each.complete and not self.ran_out_of_time)
        self.ran_out_of_time |= not found.complete
        return found

    def _countdown(self, share: float) -> Callable[[], float]:
        """A function that tells the seconds that remain of this share of the time that is now left."""
        end = self._clock.spent() + share * self._clock.left()
        return lambda: end - self._clock.spent()

    def _structure_key(self, workload: Workload) -> list[str]:
        widths = {name: group.width for name, group in workload.structure.groups.items()}
        return [*self._key, repr(widths), str(workload.wide_sample_size)]


def _probe(meter: SensitivityMeter, probe: Probe, _out_of_time: Callable[[], bool]) -> float:
    return measure_probe(meter, probe)
