"""The finished trials, judged against the goal."""

from dataclasses import replace

from automc.core import Cost, Metrics, Trial
from automc.engine._inputs import Inputs
from automc.reward import Goal, choose_front
from automc.search_spaces import Toll

BASELINE = 0
"""The number of the untouched model's record."""

# Each model on the front is kept on disk, timed again and scored on the test set, all within the search's time.
FRONT_SIZE = 5


class Standings:
    def __init__(self, inputs: Inputs, goal: Goal) -> None:
        self.trials: dict[int, Trial] = {}
        self.goal = goal
        self.toll = Toll()
        self._task, self._examples = inputs.task, len(inputs.subject.validation)
        config = inputs.config
        self.imitates = config.space is not None and config.always_distils
        """Whether every trial strives to match the original, so that divergence foretells its score."""

    @property
    def standard_error(self) -> float:
        return self._task.standard_error(self.goal.baseline.score, self._examples)

    @property
    def attempts(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.number != BASELINE]

    def add(self, *trials: Trial) -> None:
        self.trials |= {trial.number: trial for trial in trials}
        if BASELINE in self.trials and (baseline := self.trials[BASELINE].metrics):
            self.goal = replace(self.goal, baseline=baseline)
        scored = [trial for trial in self.attempts if trial.divergence is not None]
        # Estimates all share one subset, and so one error: the last says as much as all of them.
        scored = [trial for trial in scored if not trial.estimate] + [trial for trial in scored if trial.estimate][-1:]
        errors = {False: 0.6 * self.standard_error, True: 2 * self.standard_error}
        self.toll = Toll.fit([(trial.divergence or 0.0, self.drop(trial), errors[trial.estimate]) for trial in scored])

    def drop(self, trial: Trial) -> float:
        return self.goal.baseline.score - self.metrics(trial).score

    def metrics(self, trial: Trial) -> Metrics:
        """With the latency that its speed-up gives, so that trials timed under different loads compare."""
        assert trial.metrics and trial.speedup
        return replace(trial.metrics, latency_ms=self.goal.baseline.latency_ms / trial.speedup)

    def luck(self, trial: Trial) -> float:
        """The points by which its score is probably too high: half of what its divergence does not explain."""
        if trial.divergence is None or not self.imitates:
            return 0.0
        return (self.toll(trial.divergence) - self.drop(trial)) / 2

    def rank(self, trial: Trial) -> tuple[float, ...]:
        """Higher is better. To be chosen over a safer model, one must also meet the goal without its luck."""
        if trial.origin == "applied":
            # The goal is only reported. This comes before any other rank, whose first term is never positive.
            return 1, trial.examples
        metrics = self.metrics(trial)
        steadied = replace(metrics, score=min(max(metrics.score - self.luck(trial), metrics.score / 2), 100.0))
        verdict, steady = self.goal.judge(metrics), self.goal.judge(steadied)
        return -verdict.miss, steady.met, (verdict if self.goal.custom else steady).reward, steadied.score

    def front(self, numbers: set[int]) -> tuple[Trial, list[Trial]]:
        """The best of some fully scored trials, and the front among them."""
        best = max((self.trials[number] for number in sorted(numbers)), key=self.rank)
        cost: Cost = self.goal.costs[0]
        models = {number: self.metrics(self.trials[number]) for number in numbers}
        return best, [self.trials[number] for number in choose_front(models, cost, best.number, FRONT_SIZE)]
