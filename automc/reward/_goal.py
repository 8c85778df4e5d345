"""Metrics in, a number and constraints out."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from automc.config import GoalConfig
from automc.core import AutomcError, Cost, Metrics, Verdict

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


@dataclass(frozen=True)
class Goal:
    config: GoalConfig
    baseline: Metrics
    custom: Reward | None = None

    @property
    def minimized(self) -> Cost | None:
        return COSTS[self.config.minimize] if self.config.minimize else None

    @property
    def limits(self) -> dict[str, float]:
        """By the config's names, in the units of their `Metrics` fields."""
        return {
            name: limit.amount * getattr(self.baseline, COSTS[name])
            if limit.relative
            else limit.amount / (2 if name == "flops" else 1)
            for name, limit in self.config.limits.items()
        }

    @property
    def costs(self) -> tuple[Cost, ...]:
        """Those that the goal can depend on. The first is the one that the front is drawn against."""
        named = [COSTS[name] for name in (self.config.minimize, *self.config.limits) if name]
        return tuple(dict.fromkeys([*named, *(COSTS.values() if self.custom else ())])) or ("latency_ms",)

    def judge(self, metrics: Metrics) -> Verdict:
        excess = {name: getattr(metrics, COSTS[name]) / limit - 1 for name, limit in self.limits.items()}
        if (allowed := self.config.max_drop) is not None:
            excess["max_drop"] = (self.baseline.score - metrics.score - allowed - _ROUNDING) / max(allowed, 1.0)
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
        return metrics.score
