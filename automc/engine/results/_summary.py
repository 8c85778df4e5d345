"""Keeps a run's summary up to date."""

from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from automc.core import Entry, Summary, Trial, TrialCounts
from automc.engine.planning import BASELINE, Clock, TrialHistory
from automc.reward import describe
from automc.store import RunFolder
from automc.tracking import MlflowLog, Progress


def folder_name(number: int) -> str:
    """The name of a trial's folder under `front/`."""
    return f"trial-{number}"


class SummaryWriter:
    """Keeps `summary.json` current."""

    def __init__(
        self,
        summary: Summary,
        folder: RunFolder,
        history: TrialHistory,
        clock: Clock,
        mlflow: MlflowLog,
        progress: Progress,
    ) -> None:
        self.current = summary
        self.test_scores: dict[int, float] = {}
        self.prompt_speeds: dict[int, float] = {}
        self._folder, self._history, self._clock = folder, history, clock
        self._mlflow, self._progress = mlflow, progress

    def warn(self, *warnings: str) -> None:
        for warning in warnings:
            self._progress.warn(warning)
        self.publish(warnings=self.current.warnings + warnings)

    def publish(self, **changes: Any) -> None:
        history = self._history
        baseline, best, int8 = history.trials.get(BASELINE), history.best, history.int8
        self.current = replace(
            self.current,
            goal=describe(history.goal),
            seconds=self._clock.spent(),
            phases=self._clock.phases(),
            baseline=replace(self._entry(baseline), path="baseline") if baseline else None,
            best=replace(self._entry(best), path="best") if best else None,
            int8=self._entry(int8) if int8 else None,
            preset=int8.point.get("preset") if int8 else None,
            front=tuple(map(self._entry, history.front)),
            trials=TrialCounts(**Counter(str(trial.status) for trial in history.attempts)),
            mlflow=self._mlflow.run,
            mistakes=best.mistakes if best else None,
            **changes,
        )
        self._folder.write_summary(self.current)

    def _entry(self, trial: Trial) -> Entry:
        return Entry(
            **asdict(self._history.metrics(trial)),
            test_score=self.test_scores.get(trial.number),
            trial=trial.number,
            speedup=trial.speedup or 1.0,
            path=f"front/{folder_name(trial.number)}",
            speedup_range=trial.speedup_range,
            standard_error=trial.standard_error,
            other_scores=trial.other_scores,
            prompt_tokens_per_second=self.prompt_speeds.get(trial.number),
        )
