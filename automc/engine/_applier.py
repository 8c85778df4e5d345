"""`automc apply`: one fixed policy, which gets all of the time."""

from time import time

from automc.core import Policy, Trial
from automc.engine._orders import Order, Outcome, Placement
from automc.engine._schedule import Schedule


class Applier:
    def __init__(self, schedule: Schedule, placement: Placement, policy: Policy) -> None:
        self._schedule, self._placement, self._policy = schedule, placement, policy
        self._ledger = schedule.ledger
        best = self._ledger.best
        # A larger budget goes on training the model that the last one gave.
        self._parent = best if best and best.number else None
        self._epochs, seen = schedule.config.train.epochs, self._parent.examples if self._parent else 0
        if self._epochs != "auto":
            self._epochs -= seen / len(schedule.survey.workload.subject.train)
        self._done = self._parent is not None and self._epochs != "auto" and self._epochs <= 0

    def finished(self) -> bool:
        return self._done

    def next_order(self) -> Order:
        self._done, ledger, parent = True, self._ledger, self._parent
        trial = Trial(
            ledger.new_number(),
            "stopped",
            "repaired" if self._epochs == 0 else "long",
            self._policy,
            origin="applied",
            parent=parent.number if parent else None,
            started=ledger.clock.spent(),
            examples=parent.examples if parent else 0,
        )
        left = self._schedule.seconds_left() - self._schedule.overhead(self._placement)[1]
        epochs = None if self._epochs == "auto" else self._epochs
        return Order(trial, ledger.artifact(parent) if parent else None, left, epochs, time() + left)

    def promising(self, trial: Trial) -> bool:
        return True

    def learn(self, outcome: Outcome) -> None:
        self._ledger.record(outcome.trial, outcome.artifact)
