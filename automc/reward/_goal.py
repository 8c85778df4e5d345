"""Metrics in, a number and constraints out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from automc.config import GoalConfig
from automc.core import AutomcError, Cost, Forecast, Metrics, Verdict

Reward = Callable[[Metrics, Metrics], float]

COSTS: dict[str, Cost] = {
    "latency": "latency_ms",
    "macs": "macs",
    "flops": "macs",
    "params": "params",
    "size": "size_bytes",
}
# Scores are ratios of counts, so a drop of exactly `max_drop` can come out a rounding error above it.
_ROUNDING = 1e-9
_PROBES = (0.01, 0.3, 1.0)


@dataclass(frozen=True)
class Goal:
    """The config's goal, against one baseline: it turns metrics into a reward and constraints."""

    config: GoalConfig
    baseline: Metrics
    custom: Reward | None = None
    higher_is_better: bool = True
    out_of_100: bool = True

    @property
    def direction(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def point(self) -> float:
        """A point of score, in the metric's units. On a scale of the user's own, it is 1% of the baseline's."""
        return 1.0 if self.out_of_100 else abs(self.baseline.score) / 100 or 1.0

    def drop(self, score: float) -> float:
        return self.direction * (self.baseline.score - score)

    def score_after(self, drop: float) -> float:
        """The score after a drop, kept within what is possible: a user's reward may take its root or logarithm."""
        score = self.baseline.score - self.direction * drop
        if self.out_of_100:
            return min(max(score, 0.1), 100.0)
        return max(score, self.point / 10) if self.baseline.score > 0 else score

    @property
    def minimized(self) -> Cost | None:
        return COSTS[self.config.minimize] if self.config.minimize else None

    @property
    def limits(self) -> dict[str, float]:
        """The limits on costs, by the config's names, in the units of their `Metrics` fields."""
        limits: dict[str, float] = {}
        for name, limit in self.config.limits.items():
            if limit.relative:
                limits[name] = limit.amount * getattr(self.baseline, COSTS[name])
            else:
                limits[name] = limit.amount / (2 if name == "flops" else 1)
        return limits

    @property
    def costs(self) -> tuple[Cost, ...]:
        """The costs that the goal can depend on. The first is the one that the front is drawn against."""
        named = [COSTS[name] for name in (self.config.minimize, *self.config.limits) if name]
        return tuple(dict.fromkeys([*named, *self._rewarded])) or ("latency_ms",)

    @cached_property
    def _rewarded(self) -> tuple[Cost, ...]:
        """The costs that move a custom reward. If none seems to, its steps may lie between the probes."""
        if not self.custom:
            return ()
        costs = tuple(dict.fromkeys(COSTS.values()))

        def reward(shares: dict[Cost, float]) -> float:
            amounts: dict[str, Any] = {cost: getattr(self.baseline, cost) * share for cost, share in shares.items()}
            whole = {cost: amount if cost == "latency_ms" else math.ceil(amount) for cost, amount in amounts.items()}
            return self._reward(replace(self.baseline, **whole))

        # With the others at both ends, since a reward may look at one cost only once another is low enough.
        rests = [dict.fromkeys(costs, share) for share in _PROBES]
        moving = (cost for cost in costs if any(len({reward(rest | {cost: s}) for s in _PROBES}) > 1 for rest in rests))
        return tuple(moving) or costs

    def forecast(self, predicted: Metrics) -> Forecast:
        """What is recorded of a prediction: the score, and the first cost."""
        cost = self.costs[0]
        return Forecast(predicted.score, cost, getattr(predicted, cost) / max(getattr(self.baseline, cost), 1e-9))

    def judge(self, metrics: Metrics) -> Verdict:
        excess = {name: getattr(metrics, COSTS[name]) / limit - 1 for name, limit in self.limits.items()}
        if (allowed := self.config.max_drop) is not None:
            excess["max_drop"] = (self.drop(metrics.score) - allowed - _ROUNDING) / max(allowed, self.point)
        return Verdict(self._reward(metrics), excess)

    def _reward(self, metrics: Metrics) -> float:
        if self.custom:
            try:
                reward = float(self.custom(metrics, self.baseline))
            except Exception as error:
                raise AutomcError(f"The reward function failed: {type(error).__name__}: {error}") from error
            if math.isnan(reward):
                raise AutomcError(f"The reward function returned NaN for {metrics}")
            return max(-1e30, min(reward, 1e30))
        if self.minimized:
            return max(getattr(self.baseline, self.minimized), 1e-9) / max(getattr(metrics, self.minimized), 1e-9)
        return self.direction * metrics.score
