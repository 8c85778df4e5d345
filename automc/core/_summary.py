from dataclasses import dataclass, field
from typing import Literal

from automc.core._metrics import Metrics


@dataclass(frozen=True)
class Entry(Metrics):
    """A model that the run folder keeps."""

    test_score: float | None
    trial: int
    speedup: float
    path: str
    """Its folder, relative to the run folder."""
    speedup_range: tuple[float, float] | None = None
    """The 95% interval of the speed-up, from the closing timing."""


@dataclass(frozen=True)
class TrialCounts:
    completed: int = 0
    stopped: int = 0
    failed: int = 0


@dataclass(frozen=True)
class MlflowRun:
    uri: str
    experiment: str
    run_id: str


@dataclass(frozen=True)
class Summary:
    """The state of a search: `summary.json`, and what `automc.search` returns."""

    format: Literal[1] = 1
    status: Literal["running", "interrupted", "failed", "met", "unmet"] = "running"
    name: str = ""
    goal: str = ""
    """The goal in words."""
    reason: str | None = None
    """Why the search failed, or why the goal was not met."""
    metric: str = ""
    seconds: float = 0.0
    budget_seconds: float = 0.0
    budget_trials: int | None = None
    hardware: str = ""
    baseline: Entry | None = None
    best: Entry | None = None
    front: tuple[Entry, ...] = ()
    trials: TrialCounts = field(default_factory=TrialCounts)
    mlflow: MlflowRun | None = None
    warnings: tuple[str, ...] = ()
    left_whole: dict[str, str] = field(default_factory=dict)
    """Why each layer that cannot be pruned cannot be."""
    phases: dict[str, float] = field(default_factory=dict)
    """The seconds spent in each phase."""
    importances: dict[str, float] = field(default_factory=dict)
    """For each searched hyperparameter, its share of the variation in reward."""
    timed: str = ""
    """In words, the inputs and the work that a latency is of."""
    standard_error: float | None = None
    """That of a score on the validation set."""
    higher_is_better: bool = True
    int8: Entry | None = None
    """Plain int8 of the whole model. Its folder is kept even when it is not on the front."""
    left_float: dict[str, str] = field(default_factory=dict)
    """Why each part of the model that cannot be quantized cannot be."""
