import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from automc.config import without_credentials
from automc.core import MlflowRun, Summary, Trial
from automc.tracking._wording import one_line

if TYPE_CHECKING:
    from automc.tracking._mlflow_parent import ParentRun


class MlflowLog:
    """Copies a search into MLflow from a background thread, so that MLflow can neither stall nor fail it.

    What cannot be sent is tried again with each later trial, at the finish, and on resume.
    """

    def __init__(self, uri: str | None, run_folder: Path, experiment: str, previous: MlflowRun | None) -> None:
        self.run = previous
        """The parent run. `previous` stands until the store answers, so that an outage does not lose it."""
        self._folder = run_folder.resolve()
        beside = f"sqlite:///{quote(str(self._folder.parent / 'mlflow.db'))}"
        self._uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or beside
        self._experiment = experiment
        self._params: dict[str, Any] = {}
        self._parent: ParentRun | None = None
        self._unsent: dict[int, Trial] = {}
        self._error: Exception | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._abandoned = Event()
        # A daemon, because a server that never answers must not keep the process alive.
        self._thread = Thread(target=self._work, name="automc-mlflow", daemon=True)
        self._thread.start()

    def start(self, params: dict[str, Any], trials: Sequence[Trial]) -> None:
        """Open or reopen the parent run, and send those of the logged `trials` that it lacks."""
        self._params = dict(params)
        self._jobs.put(partial(self._send, *trials))

    def record(self, trial: Trial) -> None:
        self._jobs.put(partial(self._send, trial))

    def finish(self, summary: Summary, timeout: float) -> str | None:
        """Close the parent run, with the run folder's report and best model. Returns a warning if any is unsent."""
        self._jobs.put(partial(self._close, summary))
        self._jobs.put(None)
        self._thread.join(max(timeout, 0))
        if self._thread.is_alive():
            self._abandoned.set()
            cause = f"it took more than {timeout:.3g} s"
        elif self._error:
            cause = one_line(without_credentials(str(self._error)))
        else:
            return None
        return f"MLflow at {without_credentials(self._uri)} lacks part of this search, which is whole on disk: {cause}"

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            if self._abandoned.is_set():
                return
            # Each job tries all that is unsent, so only the last one's failure matters.
            self._error = None
            try:
                from mlflow.utils.logging_utils import suppress_logs_in_thread

                with suppress_logs_in_thread():
                    job()
            except Exception as error:
                self._error = error

    def _open(self) -> "ParentRun":
        if self._parent is None:
            from automc.tracking._mlflow_parent import ParentRun

            self._parent = ParentRun(self._uri, self._folder, self._experiment, self.run)
            self.run = self._parent.run
        return self._parent

    def _send(self, *trials: Trial) -> None:
        self._unsent |= {trial.number: trial for trial in trials}
        parent = self._open()
        for trial in list(self._unsent.values()):
            if self._abandoned.is_set():
                return
            try:
                parent.record(trial)
                del self._unsent[trial.number]
            except Exception as error:
                # One trial that the store rejects must not hold back the rest.
                self._error = error
        parent.describe(self._params)

    def _close(self, summary: Summary) -> None:
        self._send()
        if not self._abandoned.is_set():
            self._open().close(summary)
