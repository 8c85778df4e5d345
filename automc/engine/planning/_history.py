"""The finished trials, judged against the goal."""

from dataclasses import replace

from automc.core import Cost, Metrics, Trial
from automc.engine.prepare._baseline import BaselineResult
from automc.engine.prepare._inputs import Inputs
from automc.reward import choose_front
from automc.search_spaces import ScoreDropModel

BASELINE = 0
"""The number of the untouched model's record."""

# Each model on the front is kept on disk, timed again and scored on the test set, all within the search's time.
FRONT_SIZE = 5
_TRIALS_FOR_THE_TOLL = 100


class TrialHistory:
    def __init__(self, inputs: Inputs, measured: BaselineResult) -> None:
        self.trials: dict[int, Trial] = {}
        self.goal, self._hardware = measured.goal, measured.hardware
        self.standard_error = measured.standard_error or self.goal.point
        config = inputs.config
        self.imitates = config.space is not None and config.always_distils and not inputs.task.own_training
        """Whether every trial strives to match the original, so that divergence foretells its score."""
        self._toll = ScoreDropModel()

    @property
    def attempts(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.number != BASELINE]

    def is_foreign(self, trial: Trial) -> bool:
        """Timed on other hardware, before a resume. It stays in the record, and steers nothing."""
        return trial.metrics is not None and trial.hardware != self._hardware

    def add(self, *trials: Trial) -> None:
        self.trials |= {trial.number: trial for trial in trials}
        if BASELINE in self.trials and (baseline := self.trials[BASELINE].metrics):
            self.goal = replace(self.goal, baseline=baseline)
        scored = [trial for trial in self.attempts if trial.divergence is not None]
        # Estimates all share one subset, and so one error: the last says as much as all of them.
        scored = [trial for trial in scored if not trial.estimate] + [trial for trial in scored if trial.estimate][-1:]
        point, errors = self.goal.point, {False: 0.6 * self.standard_error, True: 2 * self.standard_error}
        self._toll = ScoreDropModel.fit(
            [
                (trial.divergence or 0.0, self.drop(trial) / point, errors[trial.estimate] / point)
                for trial in scored[-_TRIALS_FOR_THE_TOLL:]
            ]
        )

    def toll(self, divergence: float) -> float:
        """The score that it is expected to cost."""
        return self._toll(divergence) * self.goal.point

    def drop(self, trial: Trial) -> float:
        assert trial.metrics
        return self.goal.drop(trial.metrics.score)

    def metrics(self, trial: Trial) -> Metrics:
        """With the latency that its speed-up gives, so that trials timed under different loads compare."""
        assert trial.metrics and trial.speedup
        return replace(trial.metrics, latency_ms=self.goal.baseline.latency_ms / trial.speedup)

    def luck(self, trial: Trial) -> float:
        """By how much its score is probably too good: half of what its divergence does not explain."""
        if trial.divergence is None or not self.imitates:
            return 0.0
        return (self.toll(trial.divergence) - self.drop(trial)) / 2

    def rank(self, trial: Trial) -> tuple[float, ...]:
        """Higher is better. To be chosen over a safer model, one must also meet the goal without its luck."""
        if trial.origin == "applied":
            # The goal is only reported. This comes before any other rank, whose first term is never positive.
            return 1, trial.examples
        goal, metrics = self.goal, self.metrics(trial)
        drop = self.drop(trial) + min(self.luck(trial), abs(metrics.score) / 2)
        verdict, steady = goal.judge(metrics), goal.judge(replace(metrics, score=goal.score_after(drop)))
        return -verdict.miss, steady.met, (verdict if goal.custom else steady).reward, -drop

    def front(self, numbers: set[int]) -> tuple[Trial, list[Trial]]:
        """The best of some fully scored trials, and the front among them."""
        best = max((self.trials[number] for number in sorted(numbers)), key=self.rank)
        cost: Cost = self.goal.costs[0]
        models = {number: self.metrics(self.trials[number]) for number in numbers}
        chosen = choose_front(models, cost, best.number, FRONT_SIZE, self.goal.direction)
        return best, [self.trials[number] for number in chosen]
