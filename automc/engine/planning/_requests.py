"""What the driver and a trial say to each other."""

import math
from dataclasses import dataclass
from typing import Protocol

from automc.core import Artifact, Checkpoint, Trial


@dataclass(frozen=True)
class TrialRequest:
    trial: Trial
    """As far as it is known beforehand: its number, fidelity, policy, point, origin and parent."""
    parent: Artifact | None = None
    seconds: float = 0.0
    """The most that it may take, up to the end of its training."""
    epochs: float | None = None
    latest: float = math.inf
    """When its training must end, by `time.time`, however long its worker took to start."""
    progress: float = 0.0
    """Where its schedule stood, if `parent` is a checkpoint of this very trial."""


@dataclass(frozen=True)
class TrialReport:
    """A trial's state at a moment where it could stop: half trained, estimated, or fully scored."""

    trial: Trial
    artifact: Artifact | None = None
    final: bool = False
    can_stop: bool = True
    checkpoint: Checkpoint | None = None


@dataclass(frozen=True)
class Placement:
    """Where a phase's trials run."""

    parallel: int
    threads: int
    """For each trial, or for each of its Ray Train workers."""
    train_workers: int = 0
    """0 trains inside the trial."""
    gpus: float = 0.0
    """For each trial, or for each of its workers."""
    memory: int = 0
    """What each trial reserves."""


class Planner(Protocol):
    """Decides what a phase of the search tries."""

    def finished(self) -> bool:
        """No more orders will come."""

    def next_order(self) -> TrialRequest | None:
        """None waits for a running trial."""

    def promising(self, trial: Trial) -> bool:
        """Whether a trial that could stop here should go on."""

    def learn(self, outcome: TrialReport) -> None: ...
