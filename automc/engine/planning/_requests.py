"""What a planner asks for, and the protocol that every planner follows."""

import math
from dataclasses import dataclass, field
from typing import Protocol

from automc.core import Checkpoint, Fidelity, Forecast, Point, Policy, Trial

# A guess. Throughput is recorded in the same unit, so fine-tunes on a GPU correct it.
_CORES_FOR_A_GPU = 32


@dataclass(frozen=True)
class TrialRequest:
    """A trial to run. Its result is a `Trial`."""

    number: int
    fidelity: Fidelity
    policy: Policy
    origin: str
    point: Point = field(default_factory=dict)
    parent: int | None = None
    """The trial whose trained weights it starts from."""
    examples: int = 0
    """The training examples that those weights have seen."""
    seconds: float = 0.0
    """The most that it may take, up to the end of its training."""
    cutoff: float = math.inf
    """The seconds from now by which its training must end, however long its worker takes to start."""
    epochs: float | None = None
    checkpoint: Checkpoint | None = None
    """Its own, where it was interrupted."""
    forecast: Forecast | None = None
    rival: bool = False
    """Whether it runs beside a round's own fine-tune, which alone makes checkpoints."""

    @classmethod
    def resuming(
        cls, checkpoint: Checkpoint, number: int, seconds: float, cutoff: float, epochs: float | None
    ) -> "TrialRequest":
        trial = checkpoint.trial
        return cls(
            number,
            trial.fidelity,
            trial.policy,
            trial.origin,
            trial.point,
            parent=trial.parent,
            examples=trial.examples,
            seconds=seconds,
            cutoff=cutoff,
            epochs=epochs,
            checkpoint=checkpoint,
            forecast=trial.forecast,
        )

    def unfinished(self, started: float) -> Trial:
        """The record that is logged if the trial is stopped before it has any result."""
        return Trial(
            self.number,
            "stopped",
            self.fidelity,
            self.policy,
            self.point,
            self.origin,
            self.parent,
            started=started,
            examples=self.examples,
            forecast=self.forecast,
        )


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

    @property
    def cores(self) -> int:
        """Those that one trial trains on, or as many as its GPUs are worth."""
        return (_CORES_FOR_A_GPU if self.gpus else self.threads) * max(self.train_workers, 1)


class Planner(Protocol):
    """Decides what one phase of the search tries."""

    def finished(self) -> bool:
        """Whether no more requests will come."""

    def ask(self) -> TrialRequest | None:
        """The next trial. None waits for a running one."""

    def should_continue(self, trial: Trial) -> bool:
        """Whether a trial that could stop here, half trained or with an estimated score, should go on."""

    def tell(self, trial: Trial) -> None:
        """Takes a finished trial, which the history already has."""
