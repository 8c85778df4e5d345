"""`automc apply`: one fixed policy, which gets all of the time."""

from time import time

from automc.core import Policy, Trial
from automc.engine._resuming import resumed_order
from automc.engine.planning._requests import Placement, TrialReport, TrialRequest
from automc.engine.planning._time_budget import TimeBudget


class FixedPolicyPlanner:
    def __init__(self, schedule: TimeBudget, placement: Placement, policy: Policy) -> None:
        self._schedule, self._placement, self._policy = schedule, placement, policy
        self._ledger = schedule.ledger
        best = self._ledger.best
        # A larger budget goes on training the model that the last one gave.
        self._parent = best if best and best.number else None
        epochs = self._epochs_after(self._parent.examples if self._parent else 0)
        self._done = self._parent is not None and epochs is not None and epochs <= 0

    def _epochs_after(self, examples: int) -> float | None:
        epochs = self._schedule.config.train.epochs
        return None if epochs == "auto" else epochs - examples / len(self._schedule.survey.workload.subject.train)

    def finished(self) -> bool:
        return self._done and not self._ledger.checkpoint

    def next_order(self) -> TrialRequest:
        self._done, ledger, parent = True, self._ledger, self._parent
        if ledger.checkpoint:
            epochs = self._epochs_after(ledger.checkpoint.trial.examples)
            return resumed_order(self._schedule, self._placement, True, epochs)
        epochs = self._epochs_after(parent.examples if parent else 0)
        trial = Trial(
            ledger.new_number(),
            "stopped",
            "repaired" if epochs == 0 else "long",
            self._policy,
            origin="applied",
            parent=parent.number if parent else None,
            started=ledger.clock.spent(),
            examples=parent.examples if parent else 0,
        )
        left = self._schedule.seconds_left() - self._schedule.overhead(self._placement)[1]
        return TrialRequest(trial, ledger.artifact(parent) if parent else None, left, epochs, time() + left)

    def promising(self, trial: Trial) -> bool:
        return True

    def learn(self, outcome: TrialReport) -> None:
        self._ledger.record(outcome.trial, outcome.artifact)
