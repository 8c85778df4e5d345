"""The search proper: the solver's proposals, then the controller's, with short fine-tunes for the most promising."""

from collections.abc import Callable
from math import log
from statistics import median
from time import time

from automc.core import (
    LEAST_DIVERGENCE,
    AutomcError,
    Choice,
    Fidelity,
    Point,
    Policy,
    Range,
    Space,
    Trial,
    Verdict,
    to_json,
)
from automc.engine._hyperparameters import acts_before_training, defaults
from automc.engine.planning._cost_target import FIRST_PROPOSALS, CostTarget
from automc.engine.planning._history import BASELINE
from automc.engine.planning._requests import Placement, TrialReport, TrialRequest
from automc.engine.planning._study import Study
from automc.engine.planning._time_budget import ACTOR_START_SECONDS, TimeBudget

_SHORT_FINE_TUNES = 4
_SHORT_SHARE = 0.28
_TRIALS_WHEN_ALL_TRAIN = 16
_SLACK, _WIDENING = 1.06, 1.5
_REPEATS_TO_GIVE_UP = 12
_HOPELESS = 1.5
_FRONT_DROP = 10.0
"""The solver's proposals are scored in full, to fill out the front, unless they lose more points than this."""


class SearchPlanner:
    def __init__(
        self,
        schedule: TimeBudget,
        placement: Placement,
        hyperparameters: tuple[Choice | Range, ...],
        earlier: list[Policy],
        finishing_cores: int,
    ) -> None:
        self._schedule, self._placement, self._finishing_cores = schedule, placement, finishing_cores
        self._config, self._ledger, self._menu = schedule.config, schedule.ledger, schedule.survey.menu
        self._standings = schedule.ledger.standings
        self._fidelity: Fidelity = "short" if schedule.every_trial_trains else "repaired"
        # A repaired trial says nothing about a learning rate, so those have a controller of their own.
        self._joint = tuple(each for each in hyperparameters if self._fidelity == "short" or acts_before_training(each))
        self._training = tuple(each for each in hyperparameters if each not in self._joint)
        self._core_seconds = max(schedule.exploring_seconds_left(), 1.0) * placement.parallel
        self._running: dict[int, Trial] = {}
        self._known = {to_json(trial.policy): trial for trial in self._history(self._fidelity)}
        self._slack = _SLACK
        self._exhausted = False
        self._aim = self._take_aim()
        self._earlier = [self._point_of(policy) for policy in earlier]
        # Each is placed only when its turn comes, by an aim that those before it have corrected.
        self._multiples = list(FIRST_PROPOSALS)
        self._study: Study | None = None
        space = Space(self._training, defaults(self._training), lambda _: 0.0)
        self._tuning = self._training and self._new_study(space, self._judge_training, self._history("short"))

    def finished(self) -> bool:
        seconds = [trial.seconds for trial in self._history(self._fidelity)[-9:]]
        out_of_time = not self._schedule.may_explore_for(median(seconds or [0.1]), self._placement.parallel)
        trials = self._schedule.trials_left() - len(self._running.keys() - {BASELINE})
        return self._exhausted or out_of_time or trials <= self._schedule.trials_for_the_finish

    def next_order(self) -> TrialRequest | None:
        if BASELINE not in self._standings.trials:
            return None if self._running else self._order("baseline", self._fidelity, defaults(self._joint))
        while self._earlier or self._multiples:
            origin = "earlier run" if self._earlier else "solver"
            point = self._earlier.pop(0) if self._earlier else self._aim.proposal(self._multiples.pop(0))
            point = defaults(self._joint) | point
            if to_json(self._policy(point)) not in self._known:
                return self._order(origin, self._fidelity, point)
        return self._short_fine_tune() or self._proposal()

    def promising(self, trial: Trial) -> bool:
        if trial.metrics:
            best = self._ledger.best
            return (
                trial.origin == "earlier run"
                or (trial.origin == "solver" and self._standings.drop(trial) < _FRONT_DROP * self._standings.goal.point)
                or not best
                or self._standings.rank(trial) > self._standings.rank(best)
            )
        if (at := len(trial.losses) - 1) < 6:
            return True
        others = [
            other.losses[at][1]
            for other in self._history("short")
            if len(other.losses) > at and _methods(other) == _methods(trial)
        ]
        return len(others) < 3 or trial.losses[at][1] < _HOPELESS * median(others)

    def learn(self, outcome: TrialReport) -> None:
        del self._running[outcome.trial.number]
        if outcome.trial.number == BASELINE and not outcome.artifact:
            if outcome.trial.error:
                raise AutomcError(f"The baseline could not be trained: {outcome.trial.error}")
            self._exhausted = True
            return
        trial = self._ledger.record(outcome.trial, outcome.artifact)
        if trial.fidelity == self._fidelity:
            self._known[to_json(trial.policy)] = trial
            if self._study and self._aim.covers(trial.point):
                self._study.tell(trial)
        elif self._tuning:
            self._tuning.tell(trial)
        if self._fidelity == "repaired" and (trial.fidelity == "short" or trial.origin == "solver"):
            self._correct_the_aim()

    def _correct_the_aim(self) -> None:
        aim = self._take_aim()
        if abs(log(aim.cost / aim.cost_of(self._aim.point))) > 0.03:
            self._aim, self._study = aim, None
            if 1.0 not in self._multiples:
                self._multiples.append(1.0)

    def best_hyperparameters(self) -> Point:
        """Those of the best fine-tune so far, for the long one."""
        tuned = [trial for trial in self._history("short") if trial.metrics]
        if not tuned:
            return defaults(self._training + self._joint)
        if self._fidelity == "short":
            return max(tuned, key=self._standings.rank).policy.overrides
        return max(tuned, key=lambda trial: self._judge_training(trial).reward).policy.overrides

    def _history(self, fidelity: Fidelity) -> list[Trial]:
        standings = self._standings
        return [
            trial
            for trial in standings.trials.values()
            if trial.fidelity == fidelity and not standings.is_foreign(trial)
        ]

    def _take_aim(self) -> CostTarget:
        schedule = self._schedule
        seconds = schedule.seconds_left() - max(schedule.exploring_seconds_left(), 0.0) if schedule.has_finish else 0.0
        if (cap := self._config.search.trials) and (tried := self._history(self._fidelity)):
            # The number of trials may end the search first, and then the finish is shorter too.
            seconds = min(seconds, 2 * (ACTOR_START_SECONDS + cap * median(trial.seconds for trial in tried)))
        return CostTarget(
            schedule.survey, self._standings, 0.7 * max(seconds, 0.0) * self._finishing_cores, self._slack
        )

    def _new_study(self, space: Space, judge: Callable[[Trial], Verdict], history: list[Trial]) -> Study:
        return Study(self._config.search.controller, space, self._config.seed, judge, history)

    def _judge(self, trial: Trial) -> Verdict:
        if trial.fidelity == "repaired" and self._menu.knobs:
            return self._aim.verdict(trial)
        return self._standings.goal.judge(self._standings.metrics(trial))

    def _judge_training(self, trial: Trial) -> Verdict:
        """The share of its loss that a fine-tune won back, so that different policies compare."""
        repaired = self._known.get(to_json(self._policy(trial.point, self._joint)))
        if repaired is None or repaired.metrics is None:
            return Verdict(0.0, {})
        if self._standings.imitates:
            return Verdict(1 - (trial.divergence or 0.0) / max(repaired.divergence or 0.0, LEAST_DIVERGENCE), {})
        return Verdict(
            1 - self._standings.drop(trial) / max(self._standings.drop(repaired), self._standings.goal.point / 10), {}
        )

    def _proposal(self) -> TrialRequest | None:
        while not self._exhausted:
            if self._study is None:
                self._aim = self._take_aim()
                space = self._aim.space(self._joint, defaults(self._joint))
                if not space.dimensions:
                    self._exhausted = True
                    break
                self._study = self._new_study(
                    space,
                    self._judge,
                    [trial for trial in self._history(self._fidelity) if self._aim.covers(trial.point)],
                )
            for _ in range(_REPEATS_TO_GIVE_UP):
                point = self._menu.canonical(self._aim.point | self._study.ask())
                known = self._known.get(to_json(self._policy(point)))
                if known is None:
                    return self._order(self._config.search.controller, self._fidelity, point)
                if known.number not in self._running:
                    self._study.tell(known, point)
            # All that lies near the aim has been tried.
            self._exhausted = self._aim.allows_everything
            self._slack, self._study = self._slack * _WIDENING, None
        return None

    def _short_fine_tune(self) -> TrialRequest | None:
        """Spread over the search: the first tells how much training wins back, and later ones find better policies."""
        schedule = self._schedule
        if self._fidelity == "short" or not schedule.has_finish or self._study is None:
            return None
        begun = self._history("short") + [trial for trial in self._running.values() if trial.fidelity == "short"]
        seconds = self._core_seconds * min(_SHORT_SHARE / _SHORT_FINE_TUNES, 0.2 / self._placement.parallel)
        before, after = schedule.overhead(self._placement)
        left = schedule.exploring_seconds_left()
        due = (1 - left * self._placement.parallel / self._core_seconds) * (_SHORT_FINE_TUNES + 1) > len(begun)
        if len(begun) >= _SHORT_FINE_TUNES or not due or seconds < before + after or left < seconds + after:
            return None
        verdicts = self._study.verdicts
        if not verdicts:
            return None
        point = self._standings.trials[max(verdicts, key=lambda number: verdicts[number].rank)].point
        settings = self._tuning.ask() if self._tuning and begun else defaults(self._training)
        return self._order("promoted", "short", point | settings, seconds)

    def _order(self, origin: str, fidelity: Fidelity, point: Point, seconds: float | None = None) -> TrialRequest:
        number = BASELINE if origin == "baseline" else self._ledger.new_number()
        policy = self._policy(point, self._joint + self._training)
        trial = Trial(number, "stopped", fidelity, policy, point, origin, started=self._ledger.clock.spent())
        self._running[number] = trial
        if fidelity == self._fidelity:
            self._known[to_json(policy)] = trial
        epochs = self._config.train.epochs
        before, after = self._schedule.overhead(self._placement)
        left = self._schedule.exploring_seconds_left(extended=True) - after
        if seconds is None:
            seconds = left
            if epochs == "auto":
                seconds = min(seconds, before + self._core_seconds / _TRIALS_WHEN_ALL_TRAIN)
        return TrialRequest(trial, seconds=seconds, epochs=None if epochs == "auto" else epochs, latest=time() + left)

    def _policy(self, point: Point, dimensions: tuple[Choice | Range, ...] | None = None) -> Policy:
        names = [each.name for each in (self._joint if dimensions is None else dimensions)]
        return self._menu.policy(point, {name: point[name] for name in names if name in point})

    def _point_of(self, policy: Policy) -> Point:
        usable = {each.name: policy.overrides[each.name] for each in self._joint if _allows(each, policy.overrides)}
        return self._menu.nearest(policy) | defaults(self._joint) | usable


def _methods(trial: Trial) -> Point:
    """Losses compare only under the same distillation."""
    return {key: value for key, value in trial.policy.overrides.items() if key.startswith("methods.")}


def _allows(dimension: Choice | Range, overrides: Point) -> bool:
    value = overrides.get(dimension.name)
    if isinstance(dimension, Choice):
        return dimension.name in overrides and value in dimension.options
    return isinstance(value, int | float) and dimension.low <= value <= dimension.high
