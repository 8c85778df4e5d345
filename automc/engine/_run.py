"""One invocation of a search or of `apply`, from its baseline to its report."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from automc.core import Choice, Metrics, Origin, Policy, Range, Summary, Trial
from automc.engine.planning import BASELINE, TimeBudget
from automc.engine.results._conclusion import closing_warnings, conclusion, warnings_from_the_test_set, write_documents
from automc.engine.results._recorder import RunRecorder
from automc.engine.results._summary import SummaryWriter
from automc.store import RunFolder
from automc.tracking import MlflowLog, Progress

_LEAST_WAIT_FOR_MLFLOW = 30.0


class Run(ABC):
    """The steps that every run has. Making one measures the baseline and finds the space, and writes nothing."""

    def __init__(self, budget: TimeBudget, folder: RunFolder, progress: Progress, layers: Sequence[str]) -> None:
        self._budget, self._config, self._history, self._clock = budget, budget.config, budget.history, budget.clock
        self._folder, self._progress, self._layers = folder, progress, layers

    def execute(self, earlier: Sequence[Policy], mlflow: MlflowLog) -> Summary:
        """Runs in a folder that has been claimed. However that ends, the summary, the report and MLflow say so."""
        config, folder, history, clock = self._config, self._folder, self._history, self._clock
        first = Summary(
            name=config.name, budget_seconds=config.search.time, budget_trials=config.search.trials, **self._facts()
        )
        self._summary = summary = SummaryWriter(first, folder, history, clock, mlflow, self._progress)
        self._recorder = RunRecorder(folder, history, clock, summary, mlflow, self._progress)
        try:
            self._compress(earlier)
            self._start_mlflow()
            self._conclude()
        except KeyboardInterrupt:
            summary.publish(status="interrupted")
            raise
        except BaseException as error:
            summary.publish(status="failed", reason=str(error))
            raise
        finally:
            try:
                self._start_mlflow()
                write_documents(config, summary.current, history.best, folder)
            finally:
                warning = mlflow.finish(summary.current, max(clock.left(), _LEAST_WAIT_FOR_MLFLOW))
            summary.warn(*filter(None, [warning]))
        return summary.current

    @abstractmethod
    def _facts(self) -> dict[str, Any]:
        """The fields of the summary that are known from the start."""

    @abstractmethod
    def _compress(self, earlier: Sequence[Policy]) -> None:
        """Records the baseline, and then searches or applies."""

    @abstractmethod
    def _time_again(self) -> None:
        """Times the kept models, side by side."""

    @abstractmethod
    def _describe_the_best(self) -> None:
        """Scores the kept models on the test set, and explains the best one's choices."""

    @abstractmethod
    def _why_unchanged(self) -> str | None:
        """Why `apply` compressed nothing, if it was asked to."""

    def _hyperparameters(self) -> tuple[Choice | Range, ...]:
        return ()

    def _retime_after_a_move(self) -> None:
        history = self._history
        if foreign := next(filter(history.is_foreign, (history.trials[number] for number in history.kept)), None):
            self._summary.warn(
                f"Earlier trials were timed on {foreign.hardware}. The front is timed again, and the rest set aside."
            )
            self._time_again()

    def _start_mlflow(self) -> None:
        """Starts logging to MLflow. Call it after the measurements, which its worker would disturb."""
        self._recorder.start_mlflow(self._config, self._layers)

    def _conclude(self) -> None:
        self._clock.enter("report")
        if self._history.best:
            self._progress.phase("Timing the front again")
            self._time_again()
            self._describe_the_best()
        self._recorder.close()
        scores, error = self._summary.test_scores, self._summary.current.standard_error or 0.0
        self._summary.warn(*warnings_from_the_test_set(self._budget, scores, error), *closing_warnings(self._budget))
        self._summary.publish(**conclusion(self._budget, self._hyperparameters(), self._why_unchanged()))

    def _baseline_trial(self, policy: Policy, metrics: Metrics, hardware: str, other_scores: dict[str, float]) -> Trial:
        """The trial of the untouched model. A resumed run keeps the one that it recorded."""
        return self._history.trials.get(BASELINE) or Trial(
            BASELINE,
            "completed",
            "untouched",
            policy,
            origin=Origin.BASELINE,
            metrics=metrics,
            divergence=0.0,
            hardware=hardware,
            baseline_latency_ms=metrics.latency_ms,
            other_scores=other_scores,
        )
