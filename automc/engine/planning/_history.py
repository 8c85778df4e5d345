from collections.abc import Iterable
from copy import copy
from dataclasses import replace

from automc.core import Checkpoint, Metrics, Origin, Trial
from automc.reward import Goal, choose_front
from automc.surrogates import Drop, ScoreDropModel, SearchPriors, priors

BASELINE = 0
"""The number of the untouched model's record."""
# Each model on the front is kept on disk, timed again and scored on the test set, all within the search's time.
FRONT_SIZE = 5
_TRIALS_FOR_THE_DROP_MODEL = 100


class TrialHistory:
    """The finished trials, judged against the goal: the best, and the Pareto front."""

    def __init__(
        self, goal: Goal, hardware: str, standard_error: float, distils: bool, priors: SearchPriors = SearchPriors()
    ) -> None:
        """`standard_error` is the validation score's, or 0 where that is unknown."""
        self.goal, self.standard_error = goal, standard_error or goal.point
        self.distils = distils
        """Whether every trial strives to match the original, so that divergence foretells its score."""
        self.trials: dict[int, Trial] = {}
        self.best: Trial | None = None
        self.front: list[Trial] = []
        self.kept: set[int] = set()
        """The trials whose models are at hand: the front, the baseline and plain int8."""
        self.checkpoint: Checkpoint | None = None
        """That of a long fine-tune which has not ended in a model."""
        self.hardware, self._last_number = hardware, BASELINE
        self.priors = priors
        self._drop_model: ScoreDropModel | None = None
        """Fitted when it is needed."""

    @property
    def attempts(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.number != BASELINE]

    @property
    def int8(self) -> Trial | None:
        """Plain int8 of the whole model, or llama.cpp's own preset, which is the result to beat."""
        found = (self.trials[number] for number in self.kept)
        return next((trial for trial in found if trial.is_reference), None)

    def new_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def add(self, trials: Iterable[Trial], with_models: Iterable[int] = ()) -> list[Trial]:
        """Adds or replaces trials, and returns them with their verdicts. `with_models` may enter the front."""
        numbers = []
        for trial in trials:
            self.trials[trial.number] = trial
            numbers.append(trial.number)
        if BASELINE in self.trials and (baseline := self.trials[BASELINE].metrics):
            self.goal = replace(self.goal, baseline=baseline)
        for number in numbers:
            self.trials[number] = self._judged(self.trials[number])
        self._last_number = max([self._last_number, *numbers])
        self._drop_model = None
        self._choose(self.kept | (self.trials.keys() & with_models))
        return [self.trials[number] for number in numbers]

    def would_keep(self, number: int) -> bool:
        """Whether a trial that was added without its model would be kept with it."""
        with_model = copy(self)
        with_model._choose(self.kept | {number})
        return number in with_model.kept

    def offer_checkpoint(self, checkpoint: Checkpoint | None) -> None:
        self.checkpoint = checkpoint
        if checkpoint:
            self._last_number = max(self._last_number, checkpoint.trial.number)

    def take_checkpoint(self) -> tuple[Checkpoint, int]:
        """The checkpoint, which is tried only once, and the number under which its trial goes on."""
        checkpoint, self.checkpoint = self.checkpoint, None
        assert checkpoint
        # A trial that lost its node is in the log already, as failed.
        return checkpoint, self.new_number() if checkpoint.trial.number in self.trials else checkpoint.trial.number

    def is_foreign(self, trial: Trial) -> bool:
        """Whether it was timed on other hardware, before a resume. It stays in the record, and steers nothing."""
        return trial.metrics is not None and trial.hardware != self.hardware

    def drop(self, trial: Trial) -> float:
        assert trial.metrics
        return self.goal.drop(trial.metrics.score)

    def expected_drop(self, divergence: float) -> float:
        self._drop_model = self._drop_model or ScoreDropModel.fit(self.drops(), self.priors.drop)
        return self._drop_model(divergence) * self.goal.point

    def drops(self) -> list[Drop]:
        """What the score-drop model is fitted to."""
        scored = [trial for trial in self.attempts if trial.divergence is not None]
        # Estimates all share one subset, and so one error: the last says as much as all of them.
        last = next((trial for trial in reversed(scored) if trial.estimate), None)
        scored = [trial for trial in scored if not trial.estimate or trial is last]
        point, drops = self.goal.point, []
        for trial in scored[-_TRIALS_FOR_THE_DROP_MODEL:]:
            # Without labels the baseline is perfect, and its error says nothing of a trial's.
            error = max(self.standard_error, trial.standard_error or 0.0)
            error *= priors.ESTIMATED_DROP_ERROR if trial.estimate else priors.DROP_ERROR
            drops.append(Drop(trial.divergence or 0.0, self.drop(trial) / point, error / point))
        return drops

    def metrics(self, trial: Trial) -> Metrics:
        """With the latency that its speed-up gives, so that trials timed under different loads compare."""
        assert trial.metrics and trial.speedup
        return replace(trial.metrics, latency_ms=self.goal.baseline.latency_ms / trial.speedup)

    def loses_too_much(self, trial: Trial) -> bool:
        allowed = self.goal.config.max_drop
        return allowed is not None and not trial.met and self.drop(trial) > allowed

    def residual(self, trial: Trial) -> float:
        """By how much its score is probably too good: half of what its divergence does not explain."""
        # Plain int8 is not the pick of many trials, so selection has not flattered it.
        if trial.divergence is None or not self.distils or trial.is_reference:
            return 0.0
        return (self.expected_drop(trial.divergence) - self.drop(trial)) / 2

    def rank(self, trial: Trial) -> tuple[float, ...]:
        """Higher is better. To be chosen over a safer model, one must also meet the goal without its residual."""
        if trial.origin == Origin.APPLIED:
            # The goal is only reported. This comes before any other rank, whose first term is never positive.
            return 1, trial.examples
        goal, metrics = self.goal, self.metrics(trial)
        drop = self.drop(trial) + min(self.residual(trial), abs(metrics.score) / 2)
        measured, shrunk = goal.judge(metrics), goal.judge(replace(metrics, score=goal.score_after(drop)))
        return -measured.miss, shrunk.met, measured.reward if goal.custom else shrunk.reward, -drop

    def _judged(self, trial: Trial) -> Trial:
        if trial.metrics is None or self.is_foreign(trial):
            return trial
        verdict = self.goal.judge(self.metrics(trial))
        return replace(trial, reward=verdict.reward, met=verdict.met)

    def _choose(self, numbers: set[int]) -> None:
        if not numbers:
            return
        self.best = max((self.trials[number] for number in sorted(numbers)), key=self.rank)
        models = {number: self.metrics(self.trials[number]) for number in numbers}
        front = choose_front(models, self.goal.costs[0], self.best.number, FRONT_SIZE, self.goal.direction)
        self.front = [self.trials[number] for number in front]
        # The final timing may yet leave nothing better than one of these.
        references = {number for number in numbers if number == BASELINE or self.trials[number].is_reference}
        self.kept = {*front, *references}
