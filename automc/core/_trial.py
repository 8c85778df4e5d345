"""The record of one trial."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal

from automc.core._metrics import Cost, Metrics
from automc.core._mistakes import Mistakes
from automc.core._policy import Policy

Point = dict[str, Any]
"""A value for each dimension of a search space, by the dimension's name."""

LEAST_DIVERGENCE = 1e-7
"""A divergence below this is rounding error. As a floor, it keeps logarithms and ratios finite."""

Fidelity = Literal["untouched", "repaired", "short", "long"]
"""The original model; pruned and refitted but not trained; briefly trained; given the long fine-tune."""


class Origin(StrEnum):
    """Who proposed a trial, other than a controller."""

    BASELINE = "baseline"
    INT8 = "int8"
    PRESET = "preset"
    EARLIER_RUN = "earlier run"
    SOLVER = "solver"
    PROMOTED = "promoted"
    FINISH = "finish"
    APPLIED = "applied"


@dataclass(frozen=True)
class Forecast:
    """What the surrogates expected of a fine-tune when it was planned."""

    score: float
    cost: Cost
    """The goal's first."""
    share: float
    """Of the baseline's cost, since the baseline's latency is measured again later."""


@dataclass(frozen=True)
class Trial:
    """One finished attempt, as the trial log keeps it."""

    number: int
    status: Literal["completed", "stopped", "failed"]
    """`stopped` was ended early, by the scheduler or the clock."""
    fidelity: Fidelity
    policy: Policy
    point: Point = field(default_factory=dict)
    origin: str = ""
    """An `Origin`, or a controller's name."""
    parent: int | None = None
    """The trial whose trained weights it started from."""
    metrics: Metrics | None = None
    estimate: bool = False
    """Scored on part of the validation set. An estimate guides the search and never enters the front."""
    divergence: float | None = None
    """How far its outputs are from the original's: far steadier than a score."""
    reward: float | None = None
    met: bool = False
    hardware: str = ""
    baseline_latency_ms: float | None = None
    """The baseline's latency, timed in turn with this file's."""
    started: float = 0.0
    """Seconds of the search's budget that had been spent when it began."""
    seconds: float = 0.0
    examples: int = 0
    """The training examples that it has seen, its parent's included."""
    throughput: float | None = None
    """Training examples a second, for each core."""
    losses: tuple[tuple[int, float], ...] = ()
    """The training curve: examples seen in this trial, and the mean loss since the entry before."""
    error: str | None = None
    scores: tuple[tuple[int, float], ...] = ()
    """The validation scores during training, at the ends of epochs, by the examples seen in this trial."""
    speedup_range: tuple[float, float] | None = None
    """The 95% interval of its speed-up, once it has been timed alone."""
    traceback: str | None = None
    """Of the exception that it failed with."""
    other_scores: dict[str, float] = field(default_factory=dict)
    """The task's further metrics on the validation set, by name."""
    standard_error: float | None = None
    """That of its score, unless that is an estimate."""
    mistakes: Mistakes | None = None
    """Likewise, for a classifier."""
    forecast: Forecast | None = None

    @property
    def is_reference(self) -> bool:
        """Whether it is the answer without a search: plain int8, or llama.cpp's own preset."""
        return self.origin in (Origin.INT8, Origin.PRESET)

    @property
    def speedup(self) -> float | None:
        return self.baseline_latency_ms / self.metrics.latency_ms if self.metrics and self.baseline_latency_ms else None
