"""Predicts what a language model's types cost and lose, and solves for the best of them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from math import exp, log, prod
from statistics import median
from typing import Any

from automc.core import LEAST_DIVERGENCE, Cost, Forecast, Metrics, Origin, Point, Trial, block_name, block_of
from automc.engine.planning._history import TrialHistory
from automc.search_spaces import TensorTypes, TypeSpace, pareto_front, solve, types_of
from automc.surrogates import priors

# A key or value matrix is a thousandth of the file, and the knapsack must still tell its types apart.
_BUCKETS = 20_000
_MOST_REMOVED_SHARE = 0.5
# A limit is often another file's size, rounded, so a file does not fill it to the last byte.
_SIZE_HEADROOM = 0.001
# Of the divergence by which it differs, the least that a measured loss of perplexity is believed.
_LEAST_LOSS_SHARE = 0.3


def role_of(name: str) -> str:
    """A matrix's part in the model, such as `q_proj`."""
    return name.rpartition(".")[2]


@dataclass(frozen=True)
class TypeProfile:
    """The space, with each option's sensitivity and time as they were measured before any trial."""

    space: TypeSpace
    sensitivities: dict[str, dict[str, float]]
    removals: dict[str, float]
    rates: dict[str, float]
    """Milliseconds for each weight that a generated token reads, by type. Empty unless the goal has latency."""
    baseline: Metrics
    metric: str

    def price(self, name: str, type_name: str, cost: Cost) -> float:
        layout = self.space.layout
        if cost == "size_bytes":
            return self.space.bytes_of(name, type_name)
        if cost == "latency_ms":
            return layout.macs_of(name) * self.rates.get(type_name, self.baseline.latency_ms / self.baseline.macs)
        return layout.macs_of(name) if cost == "macs" else prod(layout.matrices[name])

    def cost(self, types: Mapping[str, str], cost: Cost) -> float:
        total = sum(self.price(name, type_name, cost) for name, type_name in types.items())
        if cost == "latency_ms":
            return total
        # The vocabulary and the norms.
        others = getattr(self.baseline, cost) - sum(self.price(*each, cost) for each in self.space.untouched().items())
        return total + others

    def divergence(self, types: Mapping[str, str]) -> float:
        removed = sum(self.removals[block_name(index)] for index in self.space.removed(types))
        return removed + sum(self.sensitivities[name].get(each, 0.0) for name, each in types.items()) + LEAST_DIVERGENCE

    def weighted(self, weights: Point) -> "TypeProfile":
        """With each role's sensitivities multiplied by the exponential of its weight."""
        sensitivities = {
            name: {each: value * exp(weights.get(role_of(name), 0.0)) for each, value in values.items()}
            for name, values in self.sensitivities.items()
        }
        return replace(self, sensitivities=sensitivities)


class TypeSurrogate:
    """The profile, corrected by the trials so far."""

    def __init__(self, profile: TypeProfile, history: TrialHistory, trained: bool) -> None:
        """`trained` is whether it predicts for models after their fine-tune."""
        self._profile, self._goal = profile, history.goal
        own = [trial for trial in history.attempts if trial.metrics and trial.origin != Origin.PRESET]
        scored = [trial for trial in own if not history.is_foreign(trial)]
        # Perplexity grows by about its own value for each nat of divergence.
        self._usual = profile.baseline.score if profile.metric == "perplexity" else 1.0
        # Later fine-tunes know more, and the solver's own trials were not picked for their luck.
        alike = [trial for trial in scored if trial.examples][-1:] if trained else []
        self._share = priors.LANGUAGE_RECOVERY if trained and not alike else 1.0
        alike = alike or [trial for trial in scored if trial.origin == Origin.SOLVER]
        self._losses = {profile.divergence(types_of(trial.policy)): self._loss(history, trial) for trial in alike}
        # Only fine-tunes are timed alone, as the table was.
        ratios = [
            history.metrics(trial).latency_ms / profile.cost(types_of(trial.policy), "latency_ms")
            for trial in scored
            if trial.examples
        ]
        self._slowdown = median(ratios or [1.0])

    def drop(self, divergence: float) -> float:
        """In proportion to that of the trial whose summed sensitivity is nearest."""
        if not self._losses:
            return self._share * self._usual * divergence
        nearest = min(self._losses, key=lambda each: abs(log(each / divergence)))
        return self._share * self._losses[nearest] * divergence / nearest

    def front(self, weights: Point) -> list[TensorTypes]:
        """The solver's best at every cost, with any number of the least sensitive blocks removed."""
        profile, costs, found = self._profile.weighted(weights), self._goal.costs, []
        # Between two costs, a mixture of their prices finds what keeps within both.
        mixtures = [(cost,) for cost in costs] + ([costs] if len(costs) > 1 else [])
        for mixture in mixtures:
            prices: dict[str, dict[Any, float]] = {
                name: {each: sum(self._share_of(name, each, cost) for cost in mixture) for each in options}
                for name, options in profile.sensitivities.items()
            }

            def price(types: Point, prices: dict[str, dict[Any, float]] = prices) -> float:
                return sum(prices[name][each] for name, each in types.items())

            sensitivities: dict[str, dict[Any, float]] = profile.sensitivities
            whole = solve(sensitivities, price, [prices], refine=False, buckets=_BUCKETS)
            found += pareto_front([cut for types in whole for cut in self._cuts(types)], price, profile.divergence)
        return found

    def best(self, weights: Point) -> TensorTypes:
        """The types that serve the goal best. `weights` change the solver's preferences, but not its forecasts."""
        types = max(self.front(weights), key=lambda each: self._rank(self._totals(each)))
        return self._greedily_improved(types, self._profile.weighted(weights))

    def forecast(self, types: TensorTypes) -> Forecast:
        """Without the margins that choosing leaves."""
        divergence, latency, size, macs, params = self._totals(types)
        score = self._profile.baseline.score + self.drop(divergence)
        return self._goal.forecast(Metrics(score, latency * self._slowdown, round(macs), round(params), round(size)))

    def _loss(self, history: TrialHistory, trial: Trial) -> float:
        return max(history.drop(trial), _LEAST_LOSS_SHARE * self._usual * (trial.divergence or 0.0))

    def _share_of(self, name: str, type_name: str, cost: Cost) -> float:
        return self._profile.price(name, type_name, cost) / getattr(self._profile.baseline, cost)

    def _cuts(self, types: TensorTypes) -> list[TensorTypes]:
        profile, cuts = self._profile, [types]
        order = sorted(profile.space.removable, key=lambda index: profile.removals[block_name(index)])
        for index in order[: int(_MOST_REMOVED_SHARE * profile.space.layout.blocks)]:
            cuts.append({name: each for name, each in cuts[-1].items() if block_of(name) != index})
        return cuts

    def _totals(self, types: TensorTypes) -> tuple[float, float, float, float, float]:
        """The summed sensitivity, the latency, the size, the MACs and the parameters."""
        profile = self._profile
        latency, size, macs, params = (
            profile.cost(types, cost) if cost in self._goal.costs else getattr(profile.baseline, cost)
            for cost in ("latency_ms", "size_bytes", "macs", "params")
        )
        return profile.divergence(types), latency, size, macs, params

    def _rank(self, totals: tuple[float, ...]) -> tuple[float, ...]:
        divergence, latency, size, macs, params = totals
        drop = self.drop(max(divergence, LEAST_DIVERGENCE)) * (1 + priors.LANGUAGE_DROP_MARGIN)
        latency *= self._slowdown * (1 + priors.FORECAST_LATENCY_DEVIATION)
        size *= 1 + _SIZE_HEADROOM
        metrics = Metrics(self._profile.baseline.score + drop, latency, round(macs), round(params), round(size))
        return *self._goal.judge(metrics).rank, -drop

    def _greedily_improved(self, types: TensorTypes, preferred: TypeProfile) -> TensorTypes:
        """The front has gaps, so single changes that serve the goal better use up what its limits leave."""
        profile, costs = self._profile, self._goal.costs

        def changes(name: str, type_name: str) -> tuple[float, ...]:
            own, values = types[name], profile.sensitivities[name]
            prices = (
                profile.price(name, type_name, cost) - profile.price(name, own, cost) if cost in costs else 0.0
                for cost in ("latency_ms", "size_bytes")
            )
            return values[type_name] - values[own], *prices, 0.0, 0.0

        def sensitivity_per_cost(move: tuple[str, str]) -> float:
            """Lower is better, for a change that spends cost and for one that saves it."""
            name, values = move[0], preferred.sensitivities[move[0]]
            spent = self._share_of(*move, costs[0]) - self._share_of(name, types[name], costs[0])
            return (values[move[1]] - values[types[name]]) / (abs(spent) + 1e-12)

        types, totals = dict(types), tuple(self._totals(types))
        moves = [(name, each) for name in types for each in profile.sensitivities[name]]
        for name, type_name in sorted(moves, key=sensitivity_per_cost):
            moved = tuple(total + change for total, change in zip(totals, changes(name, type_name), strict=True))
            if self._rank(moved) > self._rank(totals):
                types[name], totals = type_name, moved
        return types
