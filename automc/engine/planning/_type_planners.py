"""Plans the search of a language model's types, and its fine-tune."""

from collections.abc import Sequence
from math import log

import numpy as np

from automc.core import LEAST_DIVERGENCE, Origin, Point, Policy, Range, Space, Trial, Verdict, to_json
from automc.engine.planning._history import TrialHistory
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.planning._study import Study
from automc.engine.planning._time_budget import TimeBudget
from automc.engine.planning._type_surrogate import TypeProfile, TypeSurrogate, role_of
from automc.search_spaces import TensorTypes, types_of

# The Fisher sensitivities leave the controller little to find, so most of the time goes to training.
_EXPLORING_SHARE = 0.08
# The solver's other proposals, as multiples of its target's divergence. They fill out the front.
_OTHER_MULTIPLES = 0.5, 2.0
_LARGEST_WEIGHT = 0.7
_REPEATS_TO_GIVE_UP, _FAILURES_TO_GIVE_UP = 12, 3
# The share of the remaining time that a round takes, by the number of rounds that remain.
_SHARES = {3: 0.3, 2: 0.6, 1: 1.0}


def will_train(budget: TimeBudget) -> bool:
    return budget.config.train.epochs != 0 and budget.config.search.trials != 1


class TypeSearchPlanner:
    """Plans the exploring: the solver's proposals, then the controller's.

    Hundreds of tensors are too many for a controller. It chooses how much each role's sensitivities are trusted, and
    the solver turns that into a type for every tensor.
    """

    def __init__(self, profile: TypeProfile, budget: TimeBudget, earlier: Sequence[Policy]) -> None:
        self._profile, self._budget, self._history = profile, budget, budget.history
        self._earlier = [profile.space.nearest(policy) for policy in earlier]
        self._multiples = [1.0, *_OTHER_MULTIPLES]
        self._running: set[int] = set()
        self._numbers = {to_json(trial.policy): trial.number for trial in self._untrained()}
        self._exhausted = False

        front = self._surrogate().front({})
        self._front = np.array(sorted((self._cost(types), log(profile.divergence(types))) for types in front)).T
        roles = dict.fromkeys(map(role_of, profile.sensitivities), 0.0)
        space = Space(tuple(Range(role, -_LARGEST_WEIGHT, _LARGEST_WEIGHT) for role in roles), roles, lambda _: 0.0)
        config, self._even = budget.config, roles
        told = [trial for trial in self._untrained() if trial.point]
        self._study = Study(config.search.controller, space, config.seed, self._judge, told)

    @property
    def only_fails(self) -> bool:
        trials = self._untrained()
        return len(trials) >= _FAILURES_TO_GIVE_UP and all(trial.error for trial in trials)

    def finished(self) -> bool:
        budget, trains = self._budget, will_train(self._budget)
        trials_left = budget.trials_left() - len(self._running) - (budget.trials_for_the_finish if trains else 0)
        left, explored = budget.seconds_left(), budget.clock.phases().get("search", 0.0)
        if trains and self._numbers:
            left = min(left, _EXPLORING_SHARE * (left + explored) - explored)
        return self._exhausted or self.only_fails or trials_left <= 0 or left < budget.untrained_trial_seconds()

    def ask(self) -> TrialRequest | None:
        while self._earlier:
            if request := self._request(Origin.EARLIER_RUN, self._earlier.pop(0), {}):
                return request
        while self._multiples:
            multiple = self._multiples.pop(0)
            if request := self._request(Origin.SOLVER, self._proposal(multiple), self._even if multiple == 1 else {}):
                return request
        for _ in range(_REPEATS_TO_GIVE_UP):
            weights = self._study.ask()
            types = self._surrogate().best(weights)
            if request := self._request(self._budget.config.search.controller, types, weights):
                return request
            if (number := self._numbers[to_json(self._profile.space.policy(types))]) not in self._running:
                self._study.tell(self._history.trials[number], weights)
        self._exhausted = True
        return None

    def should_continue(self, trial: Trial) -> bool:
        return True

    def tell(self, trial: Trial) -> None:
        self._running.remove(trial.number)
        if trial.point:
            self._study.tell(trial)

    def best_weights(self) -> Point:
        verdicts = self._study.verdicts
        return self._history.trials[max(verdicts, key=lambda number: verdicts[number].reward)].point if verdicts else {}

    def _untrained(self) -> list[Trial]:
        history = self._history
        trials = (trial for trial in history.attempts if trial.fidelity == "repaired" and not trial.is_reference)
        return [trial for trial in trials if not history.is_foreign(trial)]

    def _surrogate(self) -> TypeSurrogate:
        """Untrained trials aim at the goal itself, so that a model which meets it is in hand before any training."""
        return TypeSurrogate(self._profile, self._history, trained=False)

    def _proposal(self, multiple: float) -> TensorTypes:
        surrogate, divergence = self._surrogate(), self._profile.divergence
        target = surrogate.best({})
        if multiple == 1:
            return target
        wanted = multiple * divergence(target)
        return min(surrogate.front({}), key=lambda types: abs(log(divergence(types) / wanted)))

    def _cost(self, types: TensorTypes) -> float:
        return self._profile.cost(types, self._history.goal.costs[0])

    def _judge(self, trial: Trial) -> Verdict:
        """How far its divergence lies below what the solver's front predicts at its cost."""
        predicted = np.interp(self._cost(types_of(trial.policy)), self._front[0], self._front[1])
        return Verdict(float(predicted) - log(max(trial.divergence or 0.0, LEAST_DIVERGENCE)), {})

    def _request(self, origin: str, types: TensorTypes, weights: Point) -> TrialRequest | None:
        """None if it has been tried."""
        policy = self._profile.space.policy(types)
        if (key := to_json(policy)) in self._numbers:
            return None
        number = self._numbers[key] = self._history.new_number()
        self._running.add(number)
        return TrialRequest(number, "repaired", policy, origin, weights)


class TypeFineTunePlanner:
    """Plans the long fine-tune. Under a bound on the score it has rounds, and each corrects the next one's types."""

    def __init__(self, profile: TypeProfile, budget: TimeBudget, placement: Placement, weights: Point) -> None:
        self._profile, self._budget, self._placement, self._weights = profile, budget, placement, weights
        self._history: TrialHistory = budget.history
        self._spare_seconds = budget.seconds_left() - budget.finishing_seconds()
        trained = [trial for trial in self._history.front if trial.examples]
        self._parent = max(trained, key=lambda trial: trial.examples, default=None)
        checkpoint, affordable = self._history.checkpoint, budget.affordable_rounds(placement)
        wanted = min(budget.trials_for_the_finish, len(_SHARES)) if budget.trades_score else 1
        self._rounds_left = min(wanted - 1, affordable) if checkpoint else min(wanted, max(affordable, 1))

    def finished(self) -> bool:
        return not self._budget.allows_a_round(self._placement, self._rounds_left)

    def ask(self) -> TrialRequest:
        budget, parent = self._budget, self._parent
        epochs = None if budget.config.train.epochs == "auto" else budget.config.train.epochs
        if self._history.checkpoint:
            return budget.resumed_request(self._placement, self._rounds_left <= 0 and self._spare_seconds <= 1, epochs)
        before, after = budget.overhead(self._placement)
        left = max(budget.seconds_left() - self._spare_seconds, 1.2 * (before + after))
        seconds = left * _SHARES[self._rounds_left] - after
        self._rounds_left -= 1
        surrogate = TypeSurrogate(self._profile, self._history, trained=True)
        types = surrogate.best(self._weights)
        return TrialRequest(
            self._history.new_number(),
            "long",
            self._profile.space.policy(types),
            Origin.FINISH,
            parent=parent.number if parent else None,
            examples=parent.examples if parent else 0,
            seconds=seconds,
            cutoff=left - after,
            epochs=epochs,
            forecast=surrogate.forecast(types),
        )

    def should_continue(self, trial: Trial) -> bool:
        return True

    def tell(self, trial: Trial) -> None:
        if trial.metrics:
            self._parent = trial
