from automc.core import Origin, Policy, Trial
from automc.engine.planning._history import BASELINE
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.planning._time_budget import TimeBudget


class FixedPolicyPlanner:
    """Plans `automc apply`: one policy, which gets all of the time."""

    def __init__(self, budget: TimeBudget, placement: Placement, policy: Policy) -> None:
        self._budget, self._history, self._placement, self._policy = budget, budget.history, placement, policy
        best = self._history.best
        # A larger budget goes on training the model that the last one gave.
        self._parent = best if best and best.number != BASELINE else None
        self._examples = self._parent.examples if self._parent else 0
        epochs = self._epochs_after(self._examples)
        self._done = self._parent is not None and epochs is not None and epochs <= 0

    def finished(self) -> bool:
        return self._done and not self._history.checkpoint

    def ask(self) -> TrialRequest:
        self._done = True
        if checkpoint := self._history.checkpoint:
            return self._budget.resumed_request(self._placement, True, self._epochs_after(checkpoint.trial.examples))
        epochs = self._epochs_after(self._examples)
        left = self._budget.seconds_left() - self._budget.overhead(self._placement)[1]
        return TrialRequest(
            self._history.new_number(),
            "repaired" if epochs == 0 else "long",
            self._policy,
            Origin.APPLIED,
            parent=self._parent.number if self._parent else None,
            examples=self._examples,
            seconds=left,
            cutoff=left,
            epochs=epochs,
        )

    def should_continue(self, trial: Trial) -> bool:
        return True

    def tell(self, trial: Trial) -> None:
        pass

    def _epochs_after(self, examples: int) -> float | None:
        epochs = self._budget.config.train.epochs
        return None if epochs == "auto" else epochs - examples / self._budget.size.train_examples
