from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from math import log
from statistics import median

import numpy as np

from automc.controllers import SOLVER, is_screened
from automc.core import (
    AutomcError,
    Choice,
    Fidelity,
    Origin,
    Point,
    Policy,
    Range,
    Trial,
    Verdict,
    to_json,
)
from automc.engine.planning._cost_target import CostTarget
from automc.engine.planning._forecast import forecast
from automc.engine.planning._history import BASELINE
from automc.engine.planning._hyperparameters import acts_before_training, allows, defaults
from automc.engine.planning._profile import ModelProfile
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.planning._study import Study
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.engine.planning._time_budget import ACTOR_START_SECONDS, TimeBudget
from automc.engine.planning._training_search import TrainingSearch
from automc.surrogates import priors

# Where the solver's proposals lie, as multiples of the target's divergence.
_TARGET: Callable[[CostTarget], Point] = partial(CostTarget.proposal, multiple=1.0)
_OTHER_MULTIPLES = (0.0, 0.5, 0.25, 1.5)
# The shares of the cost that cuts leave, where they are tried without the settings.
_CUTS_ALONE = (0.55, 0.8)
# The solver's proposals are scored in full, to fill out the front, unless they lose more points than this.
_FRONT_DROP = 10.0
_TRIALS_WHEN_ALL_TRAIN = 16
# Exploring takes more than its share of the time where that brings it to so many trials.
_ENOUGH_TRIALS, _FEWEST_TRIALS = 50, 8
# How far above the target a proposal may cost, and how that widens once all below it has been tried.
_SLACK, _WIDENING = 1.06, 1.5
_REPEATS_TO_GIVE_UP, _FAILURES_TO_GIVE_UP = 12, 5
# The controller is stopped when so many trials, or two for each worker up to the second figure, have not paid.
_PATIENCE, _MOST_PATIENCE = 20, 100
# The percent of divergence that one percent of the training time is worth.
_WORTH_OF_TIME = 0.3
# The median stopping rule: a fine-tune ends if, this far along its curve, its loss is this many times the others'.
_CURVE_POINTS_TO_JUDGE, _STOPPING_RATIO = 7, 1.5


class SearchPlanner:
    """Plans the exploring: the solver's proposals, then the controller's, with short fine-tunes beside them."""

    def __init__(
        self,
        profile: ModelProfile,
        budget: TimeBudget,
        placement: Placement,
        finishing_cores: float,
        earlier: Sequence[Policy] = (),
    ) -> None:
        """`earlier` are the policies of `search.start_from`."""
        self._profile, self._space, self._budget, self._history = profile, profile.space, budget, budget.history
        self._config, self._placement, self._finishing_cores = budget.config, placement, finishing_cores
        self._fidelity: Fidelity = "short" if budget.every_trial_trains else "repaired"
        # An untrained trial says nothing about a learning rate, so those have a controller of their own.
        searched = profile.hyperparameters
        self._joint = tuple(each for each in searched if budget.every_trial_trains or acts_before_training(each))
        others = tuple(each for each in searched if each not in self._joint)
        self._training = TrainingSearch(profile, budget, placement, others)
        self._core_seconds = max(budget.exploring_seconds_left(), 1.0) * placement.parallel

        self._running: dict[int, TrialRequest] = {}
        self._numbers = {to_json(trial.policy): trial.number for trial in self._trials(self._fidelity)}
        """Those of the finished and the running trials, by policy."""
        self._slack, self._exhausted, self._failures = _SLACK, False, 0
        self._has_policies = True
        """Whether the controller is still asked. Short fine-tunes may go on after that."""
        self._target = self._new_target()
        self._earlier = [self._point_of(policy) for policy in earlier]
        # Each is placed only when its turn comes, by a target that those before it have corrected.
        self._proposals: list[Callable[[CostTarget], Point]] = [_TARGET]
        self._proposals += [partial(CostTarget.proposal, multiple=each) for each in _OTHER_MULTIPLES]
        if self._space.settings and not earlier:
            cuts_alone = [partial(CostTarget.without_settings, share=share) for share in _CUTS_ALONE]
            self._proposals = [CostTarget.without_cuts, *cuts_alone, *self._proposals, CostTarget.without_cuts]
        self._study: Study | None = None

    @property
    def only_fails(self) -> bool:
        """Whether so many trials have failed, and none has worked, that going on is pointless."""
        worked = (trial for trial in self._history.attempts if trial.metrics and trial.origin != Origin.INT8)
        return self._failures >= _FAILURES_TO_GIVE_UP and not any(worked)

    def finished(self) -> bool:
        recent = [trial.seconds for trial in self._trials(self._fidelity)[-9:] if trial.origin != Origin.INT8]
        # Until a fine-tune has placed the target, many untrained trials near it are not worth the training time.
        # Nor are they beside a setting, where they say little about the cuts.
        wanted = _ENOUGH_TRIALS if self._trials("short") and not self._space.settings else _FEWEST_TRIALS
        has_time = self._budget.may_explore_for(median(recent or [0.1]), self._placement.parallel, wanted)
        trials = self._budget.trials_left() - len(self._running.keys() - {BASELINE})
        return self._exhausted or self.only_fails or not has_time or trials <= self._budget.trials_for_the_finish

    def ask(self) -> TrialRequest | None:
        if BASELINE not in self._history.trials:
            return None if self._running else self._request(Origin.BASELINE, self._fidelity, defaults(self._joint))
        while self._earlier or self._proposals:
            if self._earlier:
                origin, point = Origin.EARLIER_RUN, self._earlier.pop(0)
            else:
                origin, point = Origin.SOLVER, defaults(self._joint) | self._proposals.pop(0)(self._target)
            if self._number_of(point) is None:
                return self._request(origin, self._fidelity, point)
        request = self._short_fine_tune() or self._controllers_proposal() or self._short_fine_tune()
        if request is None and not self._running:
            self._exhausted = True
        return request

    def should_continue(self, trial: Trial) -> bool:
        return self._deserves_a_full_score(trial) if trial.metrics else not self._is_far_behind_the_median(trial)

    def tell(self, trial: Trial) -> None:
        del self._running[trial.number]
        if trial.number == BASELINE and not trial.metrics:
            if trial.error:
                raise AutomcError(f"The baseline could not be trained: {trial.error}")
            self._exhausted = True
            return
        if trial.status == "failed":
            self._failures += 1
        if trial.fidelity != self._fidelity:
            self._training.tell(trial)
        elif self._study and self._target.covers(trial.point):
            self._study.tell(trial)
        is_first_fine_tune = trial.origin == Origin.PROMOTED and len(self._training.trials) == 1
        if self._fidelity == "repaired" and (trial.origin == Origin.SOLVER or is_first_fine_tune):
            self._correct_the_target()

    def best_hyperparameters(self) -> Point:
        """Those for the long fine-tune."""
        if self._fidelity == "short":
            tuned = [trial for trial in self._trials("short") if trial.metrics]
            return max(tuned, key=self._history.rank).policy.overrides if tuned else defaults(self._joint)
        best = self._best_untrained() if self._joint else None
        joint = {each.name: best.point[each.name] for each in self._joint} if best else defaults(self._joint)
        return joint | self._training.best()

    def _best_untrained(self) -> Trial | None:
        return max(
            filter(lambda trial: trial.metrics, self._covered()), key=lambda t: self._judge(t).rank, default=None
        )

    def _covered(self) -> list[Trial]:
        """The trials that lie in the controller's space."""
        trials = (each for each in self._trials(self._fidelity) if self._target.covers(each.point))
        return [trial for trial in trials if all(each.name in trial.point for each in self._joint)]

    def _deserves_a_full_score(self, estimated: Trial) -> bool:
        history = self._history
        if estimated.origin == Origin.EARLIER_RUN or history.best is None:
            return True
        if estimated.origin == Origin.SOLVER and history.drop(estimated) < _FRONT_DROP * history.goal.point:
            return True
        return history.rank(estimated) > history.rank(history.best)

    def _is_far_behind_the_median(self, trial: Trial) -> bool:
        points = len(trial.losses)
        if points < _CURVE_POINTS_TO_JUDGE:
            return False
        others = [
            other.losses[points - 1][1]
            for other in self._trials("short")
            if len(other.losses) >= points and _methods(other) == _methods(trial)
        ]
        return len(others) >= 3 and trial.losses[-1][1] >= _STOPPING_RATIO * median(others)

    def _trials(self, fidelity: Fidelity) -> list[Trial]:
        history = self._history
        return [each for each in history.trials.values() if each.fidelity == fidelity and not history.is_foreign(each)]

    def _new_target(self) -> CostTarget:
        budget, seconds = self._budget, 0.0
        if budget.has_finish:
            seconds = budget.seconds_left() - max(budget.exploring_seconds_left(), 0.0)
        if (cap := self._config.search.trials) and (tried := self._trials(self._fidelity)):
            # The number of trials may end the search first, and then the finish is shorter too.
            seconds = min(seconds, 2 * (ACTOR_START_SECONDS + cap * median(trial.seconds for trial in tried)))
        core_seconds = priors.TRAINING_SHARE_OF_THE_FINISH * max(seconds, 0.0) * self._finishing_cores
        return CostTarget(self._profile, budget.size, self._history, core_seconds, self._slack)

    def _correct_the_target(self) -> None:
        target = self._new_target()
        if abs(log(target.cost / target.cost_of(self._target.point))) > 0.03:
            self._target, self._study = target, None
            if _TARGET not in self._proposals:
                self._proposals.append(_TARGET)

    def _judge(self, trial: Trial) -> Verdict:
        if trial.fidelity == "repaired" and self._space.choices:
            return self._target.verdict(trial)
        return self._history.goal.judge(self._history.metrics(trial))

    def _controllers_proposal(self) -> TrialRequest | None:
        controller = self._config.search.controller
        while self._has_policies:
            if self._study is None:
                self._target = self._new_target()
                space = self._target.controller_space(self._joint, defaults(self._joint))
                if not space.dimensions:
                    break
                self._study = Study(controller, space, self._config.seed, self._judge, self._covered())
                # The solver's point, by all its proposals' results. A controller tries only that point's neighbours.
                start = self._space.canonical(defaults(self._joint) | self._target.point)
                if self._fidelity == "repaired" and self._number_of(start) is None:
                    return self._request(Origin.SOLVER, self._fidelity, start)
            if self._has_stopped_paying(self._study):
                break
            for _ in range(_REPEATS_TO_GIVE_UP):
                proposal = self._space.canonical(self._target.point | self._study.ask())
                for point in reversed(self._revisions(proposal)):
                    if self._number_of(point) is None:
                        return self._request(controller, self._fidelity, point)
                number = self._number_of(proposal)
                if number is not None and number not in self._running:
                    self._study.tell(self._history.trials[number], proposal)
            # All that lies near the target has been tried.
            if self._target.allows_everything or controller == SOLVER:
                break
            self._slack, self._study = self._slack * _WIDENING, None
        self._has_policies = False
        return None

    def _revisions(self, proposal: Point) -> list[Point]:
        """The proposal, and then what the surrogates would rather try."""
        knows_the_reward = self._fidelity == "repaired" and self._space.choices and not self._history.goal.custom
        if not knows_the_reward or not is_screened(self._config.search.controller):
            return [proposal]
        rng = np.random.default_rng([self._config.seed % 2**32, len(self._numbers)])
        return list(map(self._space.canonical, self._target.screen.revisions(proposal, self._trials("repaired"), rng)))

    def _has_stopped_paying(self, study: Study) -> bool:
        """Whether the latest untrained trials have gained less than their time would have in training."""
        budget, parallel = self._budget, self._placement.parallel
        if self._fidelity != "repaired" or not budget.has_finish or self._config.search.trials:
            return False
        patience, verdicts = min(max(_PATIENCE, 2 * parallel), _MOST_PATIENCE), list(study.verdicts.values())
        if len(verdicts) <= patience:
            return False
        before, now = (max(each, key=lambda verdict: verdict.rank) for each in (verdicts[:-patience], verdicts))
        seconds = patience * budget.untrained_trial_seconds() / parallel
        # A custom reward has no known unit, so any gain will do.
        price = 0.0 if self._history.goal.custom else _WORTH_OF_TIME * seconds / max(budget.seconds_left(), 1.0)
        return now.miss == before.miss and now.reward - before.reward <= price

    def _short_fine_tune(self) -> TrialRequest | None:
        """Spread over the exploring. The first tells how much training wins back, and the others tune the training."""
        budget, training = self._budget, self._training
        ended, running = len(training.trials), sum(each.fidelity == "short" for each in self._running.values())
        begun, left = ended + running, budget.exploring_seconds_left()
        if begun >= training.count:
            return None
        # The first one's result places the target, and later ones learn from those before them.
        if running >= (max(training.count // 2, 1) if ended else 1):
            return None
        if left < training.seconds + budget.overhead(self._placement)[1]:
            return None
        if self._has_policies:
            due = (1 - left * self._placement.parallel / self._core_seconds) * (training.count + 1) > begun
            if not due or self._study is None or not self._study.verdicts:
                return None
        point = training.policy_point
        if point is None and (best := self._best_untrained()):
            point = best.point
        if point is None:
            return None
        request = self._request(Origin.PROMOTED, "short", point | training.ask(), training.seconds)
        surrogate = Surrogate(self._profile, budget.size, self._history)
        expected = forecast(surrogate, budget, self._placement, Candidate(point), training.seconds)
        return replace(request, forecast=expected)

    def _request(self, origin: str, fidelity: Fidelity, point: Point, seconds: float | None = None) -> TrialRequest:
        number = BASELINE if origin == Origin.BASELINE else self._history.new_number()
        policy = self._policy(point, self._joint + self._training.dimensions)
        if fidelity == self._fidelity:
            self._numbers[to_json(policy)] = number
        epochs = None if self._config.train.epochs == "auto" else self._config.train.epochs
        before, after = self._budget.overhead(self._placement)
        left = self._budget.exploring_seconds_left(extended=True) - after
        if seconds is None:
            seconds = min(left, before + self._core_seconds / _TRIALS_WHEN_ALL_TRAIN) if epochs is None else left
        self._running[number] = TrialRequest(
            number, fidelity, policy, origin, point, seconds=seconds, cutoff=left, epochs=epochs
        )
        return self._running[number]

    def _number_of(self, point: Point) -> int | None:
        """That of the trial with the same policy, if there is one."""
        return self._numbers.get(to_json(self._policy(point, self._joint)))

    def _policy(self, point: Point, hyperparameters: tuple[Choice | Range, ...]) -> Policy:
        return self._space.policy(
            point, {each.name: point[each.name] for each in hyperparameters if each.name in point}
        )

    def _point_of(self, policy: Policy) -> Point:
        usable = {each.name: policy.overrides[each.name] for each in self._joint if allows(each, policy.overrides)}
        return self._space.nearest(policy) | defaults(self._joint) | usable


def _methods(trial: Trial) -> Point:
    """Losses compare only under the same distillation."""
    return {key: value for key, value in trial.policy.overrides.items() if key.startswith("methods.")}
