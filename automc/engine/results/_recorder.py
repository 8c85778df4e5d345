"""Records each trial in the log, and keeps all that derives from the log current."""

import re
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

from automc.core import Artifact, AutomcError, Checkpoint, Entry, Summary, Trial, TrialCounts
from automc.engine._clock import Clock
from automc.engine.planning._history import BASELINE, TrialHistory
from automc.reward import describe
from automc.store import RunFolder
from automc.tracking import MlflowLog, Progress

_FAILURES_TO_GIVE_UP = 5


def _folder_name(number: int) -> str:
    return f"trial-{number}"


class RunRecorder:
    def __init__(
        self,
        folder: RunFolder,
        standings: TrialHistory,
        clock: Clock,
        mlflow: MlflowLog,
        progress: Progress,
        summary: Summary,
    ) -> None:
        self.standings, self.clock, self.summary = standings, clock, summary
        self.best: Trial | None = None
        self.front: list[Trial] = []
        self.test_scores: dict[int, float] = {}
        self._folder, self._mlflow, self._progress = folder, mlflow, progress
        standings.add(*folder.trials())
        self.checkpoint = folder.checkpoint()
        """That of a long fine-tune which has not ended in a model."""
        logged = self.checkpoint and standings.trials.get(self.checkpoint.trial.number)
        if logged and logged.metrics:
            self.checkpoint = None
            folder.drop_checkpoint()
        self._last_number = max(
            [BASELINE, *standings.trials, *([self.checkpoint.trial.number] if self.checkpoint else [])]
        )
        self._failures_from_the_start = 0
        self._choose()
        self._folder.write_table(self.attempts())

    def new_number(self) -> int:
        self._last_number += 1
        return self._last_number

    def artifact(self, trial: Trial) -> Artifact:
        return self._folder.artifact(_folder_name(trial.number))

    def file(self, trial: Trial) -> bytes:
        return (self._folder.baseline() if trial.number == BASELINE else self.artifact(trial).onnx).read()

    def warn(self, *warnings: str) -> None:
        for warning in warnings:
            self._progress.warn(warning)
        self.publish(warnings=self.summary.warnings + warnings)

    def save(self, checkpoint: Checkpoint) -> None:
        self._folder.save_checkpoint(checkpoint)
        self.checkpoint = checkpoint
        self.publish()

    def offer_checkpoint_again(self) -> None:
        self.checkpoint = self._folder.checkpoint()

    def record(self, trial: Trial, artifact: Artifact | None = None) -> Trial:
        """Returns the trial as it was logged."""
        # Files come before the record that promises them.
        if artifact:
            self._folder.keep(_folder_name(trial.number), artifact)
            if trial.number == BASELINE:
                self._folder.save_baseline(artifact)
        (trial,) = self.amend(trial)
        if artifact and trial.fidelity == "long":
            self.checkpoint = None
            self._folder.drop_checkpoint()
        if trial.number != BASELINE:
            self._progress.trial(self._comparable(trial), self.summary)
        if trial.status == "failed" and not any(other.metrics for other in self.standings.attempts):
            self._failures_from_the_start += 1
            if self._failures_from_the_start == _FAILURES_TO_GIVE_UP:
                raise AutomcError(f"The first {_FAILURES_TO_GIVE_UP} trials all failed. The last said: {trial.error}")
        return trial

    def amend(self, *trials: Trial) -> list[Trial]:
        """Logs a new trial, or some again, with their verdicts. The baseline comes first, if it is among them."""
        is_new = trials[0].number not in (BASELINE, *self.standings.trials)
        if trials[0].number == BASELINE:
            self.standings.add(trials[0])
        judged = [self._judged(trial) for trial in trials]
        self.standings.add(*judged)
        for trial in judged:
            self._folder.append(trial)
            if trial.number != BASELINE:
                self._mlflow.record(self._comparable(trial))
        self._choose()
        if not (is_new and self._folder.append_row(self._comparable(judged[0]))):
            self._folder.write_table(self.attempts())
        self.publish()
        return judged

    def publish(self, **changes: Any) -> Summary:
        attempts = self.standings.attempts
        baseline = self.standings.trials.get(BASELINE)
        self.summary = replace(
            self.summary,
            goal=describe(self.standings.goal),
            seconds=self.clock.spent(),
            phases=self.clock.phases(),
            baseline=replace(self._entry(baseline), path="baseline") if baseline else None,
            best=replace(self._entry(self.best), path="best") if self.best else None,
            front=tuple(map(self._entry, self.front)),
            trials=TrialCounts(**Counter(str(trial.status) for trial in attempts)),
            mlflow=self._mlflow.run,
            **changes,
        )
        self._folder.write_summary(self.summary)
        return self.summary

    def attempts(self) -> list[Trial]:
        """As they are shown."""
        return [self._comparable(trial) for trial in self.standings.attempts]

    def _comparable(self, trial: Trial) -> Trial:
        if trial.metrics is None or self.standings.is_foreign(trial):
            return trial
        baseline_ms = self.standings.goal.baseline.latency_ms
        return replace(trial, metrics=self.standings.metrics(trial), baseline_latency_ms=baseline_ms)

    def _judged(self, trial: Trial) -> Trial:
        if trial.metrics is None:
            return trial
        verdict = self.standings.goal.judge(self.standings.metrics(trial))
        return replace(trial, reward=verdict.reward, met=verdict.met)

    def _choose(self) -> None:
        kept = self._folder.kept()
        numbers = self.standings.trials.keys() & {int(name[6:]) for name in kept if re.fullmatch(r"trial-[0-9]+", name)}
        if numbers:
            best, self.front = self.standings.front(numbers)
            if self.best is None or best.number != self.best.number:
                self._folder.set_best(_folder_name(best.number))
            self.best = best
        # The untouched model stays until the end, in case the final timing leaves nothing better.
        for name in kept - {_folder_name(trial.number) for trial in self.front} - {_folder_name(BASELINE)}:
            self._folder.drop(name)

    def _entry(self, trial: Trial) -> Entry:
        return Entry(
            **asdict(self.standings.metrics(trial)),
            test_score=self.test_scores.get(trial.number),
            trial=trial.number,
            speedup=trial.speedup or 1.0,
            path=f"front/{_folder_name(trial.number)}",
            speedup_range=trial.speedup_range,
        )

    def close(self) -> None:
        """Leaves on disk only the front, and any checkpoint that a larger budget could go on from."""
        if all(trial.number != BASELINE for trial in self.front):
            self._folder.drop(_folder_name(BASELINE))
