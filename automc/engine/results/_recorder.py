from collections.abc import Iterable
from dataclasses import replace
from time import time

from automc.config import Config
from automc.core import Artifact, Checkpoint, ModelFile, Trial
from automc.engine.planning import BASELINE, Clock, TrialHistory, TrialRequest
from automc.engine.results._summary import SummaryWriter, folder_name
from automc.engine.trial._runner import Assignment
from automc.store import RunFolder
from automc.tracking import MlflowLog, Progress


class RunRecorder:
    """Writes each trial into the history, the run folder and MLflow, and keeps the models that the history keeps."""

    def __init__(
        self,
        folder: RunFolder,
        history: TrialHistory,
        clock: Clock,
        summary: SummaryWriter,
        mlflow: MlflowLog,
        progress: Progress,
    ) -> None:
        """Replays the folder's trial log into `history`."""
        self._folder, self._history, self._clock = folder, history, clock
        self._summary, self._mlflow, self._progress = summary, mlflow, progress
        self._mlflow_started = False
        self._best: int | None = None
        self._latest: tuple[int, Artifact] | None = None
        """The last long fine-tune's model, which the next may start from though it is not on the front."""
        self._rivals: set[int] = set()
        """The long fine-tunes that make no checkpoints."""
        logged, on_disk = folder.trials(), folder.kept()
        history.add(logged, with_models=[trial.number for trial in logged if folder_name(trial.number) in on_disk])
        checkpoint = folder.checkpoint()
        ended = history.trials.get(checkpoint.trial.number) if checkpoint else None
        if ended and ended.metrics:
            folder.drop_checkpoint()
        else:
            history.offer_checkpoint(checkpoint)
        self._store_the_front()
        folder.write_table(self.attempts())

    def start_mlflow(self, config: Config, layers: Iterable[str]) -> None:
        """Sends the trials so far. Later ones are sent as they end."""
        if not self._mlflow_started:
            self._mlflow.start(config.model_dump(mode="json", exclude_none=True), self.attempts(), layers)
        self._mlflow_started = True

    def warn(self, *warnings: str) -> None:
        if warnings:
            self._summary.warn(*warnings)

    def attempts(self) -> list[Trial]:
        """Every trial but the baseline, with a latency that compares with the baseline's."""
        return [self._shown(trial) for trial in self._history.attempts]

    def artifact(self, number: int) -> Artifact:
        if self._latest and self._latest[0] == number:
            return self._latest[1]
        return self._folder.artifact(folder_name(number))

    def file(self, number: int) -> ModelFile:
        return self._folder.baseline() if number == BASELINE else self.artifact(number).file

    def assign(self, request: TrialRequest) -> Assignment:
        """The request, with the model that it starts from."""
        start = None
        if request.rival:
            self._rivals.add(request.number)
        if checkpoint := request.checkpoint:
            start = Artifact(ModelFile(b""), ModelFile(checkpoint.weights), request.policy, checkpoint.manifest)
            request = replace(request, checkpoint=replace(checkpoint, weights=b""))
        elif request.parent is not None:
            start = self.artifact(request.parent)
        return Assignment(request, start, self._clock.spent(), time() + request.cutoff)

    def record(self, trial: Trial, artifact: Artifact | None = None) -> Trial:
        """Logs a finished trial, and returns it with its verdict."""
        if trial.traceback:
            with self._folder.log_path.open("a") as log:
                log.write(f"Trial {trial.number} failed.\n{trial.traceback}\n")
        if trial.number == BASELINE and not artifact:
            return trial  # It will be trained again on resume.
        (trial,) = self._history.add([trial])
        # Files come before the record that promises them. Most models miss the front, and are never written.
        if artifact and self._history.would_keep(trial.number):
            self._folder.keep(folder_name(trial.number), artifact)
            if trial.number == BASELINE:
                self._folder.save_baseline(self._folder.artifact(folder_name(BASELINE)))
            self._history.add([], with_models=[trial.number])
        self._log(trial)
        if trial.number != BASELINE and not self._folder.append_row(self._shown(trial)):
            self._folder.write_table(self.attempts())
        if artifact and trial.fidelity == "long":
            self._latest = trial.number, artifact
            if trial.number not in self._rivals:
                self._history.offer_checkpoint(None)
                self._folder.drop_checkpoint()
        self._store_the_front()
        self._summary.publish()
        if trial.number != BASELINE:
            self._progress.trial(self._shown(trial), self._summary.current)
        return trial

    def amend(self, trials: list[Trial]) -> None:
        """Logs some trials again, with new measurements."""
        for trial in self._history.add(trials):
            self._log(trial)
        self._folder.write_table(self.attempts())
        self._store_the_front()
        self._summary.publish()

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self._folder.save_checkpoint(checkpoint)
        self._history.offer_checkpoint(checkpoint)
        self._summary.publish()

    def offer_checkpoint_again(self) -> None:
        self._history.offer_checkpoint(self._folder.checkpoint())

    def close(self) -> None:
        """Leaves on disk only the front, plain int8, and any checkpoint that a larger budget could go on from."""
        if all(trial.number != BASELINE for trial in self._history.front):
            self._folder.drop(folder_name(BASELINE))

    def _log(self, trial: Trial) -> None:
        self._folder.append(trial)
        if trial.number != BASELINE and self._mlflow_started:
            self._mlflow.record(self._shown(trial))

    def _shown(self, trial: Trial) -> Trial:
        """The trial with a latency that compares with the baseline's."""
        if trial.metrics is None or self._history.is_foreign(trial):
            return trial
        baseline_ms = self._history.goal.baseline.latency_ms
        return replace(trial, metrics=self._history.metrics(trial), baseline_latency_ms=baseline_ms)

    def _store_the_front(self) -> None:
        best = self._history.best
        if best and best.number != self._best:
            self._folder.set_best(folder_name(best.number))
            self._best = best.number
        for name in self._folder.kept() - {folder_name(number) for number in self._history.kept}:
            self._folder.drop(name)
