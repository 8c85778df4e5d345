"""`summary.json`: the state of a search, and what its report explains."""

from dataclasses import dataclass, field
from typing import Literal

from automc.core._metrics import Cost, Metrics
from automc.core._mistakes import Mistakes


@dataclass(frozen=True)
class Entry(Metrics):
    """A model that the run folder keeps."""

    test_score: float | None
    trial: int
    speedup: float
    path: str
    """Its folder, relative to the run folder."""
    speedup_range: tuple[float, float] | None = None
    """The 95% interval of the speed-up, from the final timing."""
    standard_error: float | None = None
    """That of this model's score on the validation set."""
    other_scores: dict[str, float] = field(default_factory=dict, hash=False)
    """Further validation metrics, which steer nothing. Only a language model's baseline has any."""
    prompt_tokens_per_second: float | None = None
    """A language model's speed on a prompt. Its latency is that of one generated token."""


@dataclass(frozen=True)
class TrialCounts:
    """How many trials ended in each status."""

    completed: int = 0
    stopped: int = 0
    failed: int = 0


@dataclass(frozen=True)
class MlflowRun:
    """Where a search's parent run is in MLflow."""

    uri: str
    experiment: str
    run_id: str
    experiment_id: str = ""
    """Set once the experiment holds a saved view of this search's trials."""


@dataclass(frozen=True)
class ChoiceEffect:
    """What the surrogates predict for one compression choice, which the best model either took or left."""

    layers: tuple[str, ...]
    change: str
    """In words, such as `removing layer1.0`."""
    taken: bool
    cost: Cost
    saving: float
    """In the cost's unit, with the best model's other choices as they are."""
    sensitivity: float
    """The divergence from the original's outputs that this choice causes alone."""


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
    """That of the baseline's score on the validation set."""
    higher_is_better: bool = True
    int8: Entry | None = None
    """Plain int8 of the whole model. Its folder is kept even when it is not on the front."""
    preset: str | None = None
    """For a language model, `int8` is instead llama.cpp's own preset of this name."""
    left_float: dict[str, str] = field(default_factory=dict)
    """Why each part of the model that cannot be quantized cannot be."""
    out_of_100: bool = True
    """Whether the metric is a percentage, so that a loss is in points."""
    effects: tuple[ChoiceEffect, ...] = ()
    mistakes: Mistakes | None = None
    """The best model's, if it is a classifier."""
    cpu_fallback: float | None = None
    """The share of the best model's nodes that the target's execution provider leaves to the CPU's."""
