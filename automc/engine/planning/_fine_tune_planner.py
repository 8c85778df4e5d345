"""The long fine-tune, in rounds. Each round's result corrects the aim, and the next prunes it further if it can.

Every round ends in a file that is scored and timed, so a last round that overshoots costs nothing but itself.
"""

from time import time

from automc.core import Artifact, Point, Trial
from automc.engine._resuming import resumed_order
from automc.engine.planning._requests import Placement, TrialReport, TrialRequest
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.engine.planning._time_budget import TimeBudget
from automc.engine.trial._workload import shaping

# The share of the remaining time that a round takes, by the number of rounds that remain.
_SHARES = {3: 0.27, 2: 0.53, 1: 1.0}
_OVERHEADS_IN_A_ROUND = 6
_THREAD_EFFICIENCY = 0.85


class FineTunePlanner:
    def __init__(self, schedule: TimeBudget, placement: Placement, hyperparameters: Point) -> None:
        self._schedule, self._placement, self._hyperparameters = schedule, placement, hyperparameters
        self._ledger, self._standings = schedule.ledger, schedule.ledger.standings
        self._spare_seconds = schedule.seconds_left() - schedule.finishing_seconds()
        self._latest: tuple[Trial, Artifact] | None = None
        goal = self._standings.goal
        aims = schedule.survey.menu.knobs and (goal.custom or goal.config.max_drop is not None)
        pending = self._ledger.checkpoint
        seconds = self._seconds_left() - (pending.seconds_left if pending else 0.0)
        affordable = int(seconds / (_OVERHEADS_IN_A_ROUND * sum(schedule.overhead(placement))))
        rounds = min(max(affordable, 1) if aims else 1, schedule.trials_for_the_finish, schedule.trials_left())
        if pending:
            rounds = max(min(rounds, affordable, len(_SHARES) - 1, schedule.trials_left() - 1), 0)
        self._rounds_left = int(rounds)

    def _seconds_left(self) -> float:
        return self._schedule.seconds_left() - self._spare_seconds

    def finished(self) -> bool:
        schedule = self._schedule
        if self._ledger.checkpoint:
            return False
        too_late = schedule.seconds_left() < 1.2 * sum(schedule.overhead(self._placement))
        return self._rounds_left <= 0 or schedule.trials_left() <= 0 or too_late

    def next_order(self) -> TrialRequest:
        if self._ledger.checkpoint:
            return resumed_order(self._schedule, self._placement, not self._rounds_left and not self._spare_seconds > 1)
        before, after = self._schedule.overhead(self._placement)
        left = max(self._seconds_left(), 1.2 * (before + after))
        seconds = left * _SHARES[self._rounds_left] - after
        in_all = left - self._rounds_left * (before + after)
        chosen = self._choose(seconds - before, in_all)
        self._rounds_left -= 1

        parent = chosen.parent
        overrides = self._hyperparameters | (shaping(parent.policy.overrides) if parent else {})
        trial = Trial(
            self._ledger.new_number(),
            "stopped",
            "long",
            self._schedule.survey.menu.policy(chosen.point, overrides),
            chosen.point | overrides,
            "finish",
            parent=parent.number if parent else None,
            started=self._ledger.clock.spent(),
            examples=parent.examples if parent else 0,
        )
        return TrialRequest(trial, self._artifact(parent) if parent else None, seconds, latest=time() + left - after)

    def promising(self, trial: Trial) -> bool:
        return True

    def learn(self, outcome: TrialReport) -> None:
        trial = self._ledger.record(outcome.trial, outcome.artifact)
        if outcome.artifact:
            self._latest = trial, outcome.artifact

    def _artifact(self, trial: Trial) -> Artifact:
        latest = self._latest
        return latest[1] if latest and latest[0].number == trial.number else self._ledger.artifact(trial)

    def _choose(self, seconds: float, seconds_in_all: float) -> Candidate:
        best, placement = self._ledger.best, self._placement
        if not self._schedule.survey.menu.knobs:
            return Candidate({}, best if best and best.examples else None)
        cores = (placement.threads * max(placement.train_workers, 1)) ** _THREAD_EFFICIENCY
        forecast = Surrogate(self._schedule.survey, self._standings)
        trained = [*self._ledger.front, *(self._latest[:1] if self._latest else ())]
        parents = sorted(
            {trial.number: trial for trial in trained if trial.examples}.values(), key=lambda t: t.examples
        )
        candidates = [Candidate(point) for point in forecast.points()]
        candidates += [Candidate(point, parent) for parent in parents[-2:] for point in forecast.points(parent.point)]
        target = forecast.choose(candidates, max(seconds_in_all, 0.0) * cores, best)
        if self._rounds_left == 1:
            return target
        on_the_way = forecast.points(target.parent.point if target.parent else None, target.point)
        steps = [Candidate(point, target.parent) for point in on_the_way]
        return forecast.choose(steps, max(seconds, 0.0) * cores, best)
