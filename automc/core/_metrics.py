"""What is measured of a model, and the goal's verdict on it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

Cost = Literal["latency_ms", "macs", "params", "size_bytes"]


@dataclass(frozen=True)
class Metrics:
    """The quality and the costs of one exported file."""

    score: float
    latency_ms: float
    macs: int
    params: int
    size_bytes: int


@dataclass(frozen=True)
class Verdict:
    """How well some metrics serve the goal."""

    reward: float
    """Higher is better."""
    excess: dict[str, float]
    """For each constraint, how far it is overstepped, as a share of what it allows. At most 0 when it holds."""

    @property
    def met(self) -> bool:
        return self.miss == 0

    @cached_property
    def miss(self) -> float:
        return sum(max(0.0, excess) for excess in self.excess.values())

    @property
    def rank(self) -> tuple[float, float]:
        """Higher is better: whatever meets the goal comes first, then the nearest misses."""
        return -self.miss, self.reward
