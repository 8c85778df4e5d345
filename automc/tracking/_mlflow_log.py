import math
import os
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from threading import Event, Thread
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from automc.config import without_credentials
from automc.core import MlflowRun, Summary, Trial
from automc.tracking._wording import one_line

if TYPE_CHECKING:
    from automc.tracking._mlflow_parent import ParentRun

DATABASE = "mlflow.db"
_PATIENCE_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 1e6
_UNSENT = "lacks part of this search"


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database.resolve()))}"


def says_unsent(warning: str) -> bool:
    return warning.startswith("MLflow at ") and _UNSENT in warning


class MlflowLog:
    """Copies a search into MLflow from a background thread, so that MLflow can neither stall nor fail it.

    What cannot be sent is tried again with each later trial, at the finish, and on resume.
    """

    def __init__(self, uri: str | None, run_folder: Path, experiment: str, previous: MlflowRun | None) -> None:
        self.run = previous
        """The parent run. `previous` stands until the store answers, so that an outage does not lose it."""
        self._folder = run_folder.resolve()
        self._uri = uri or os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(self._folder.parent / DATABASE)
        self._experiment = experiment
        self._params: dict[str, Any] = {}
        self._layers: Sequence[str] = ()
        self._stalled_at = math.inf
        self._parent: ParentRun | None = None
        self._unsent: dict[int, Trial] = {}
        self._error: Exception | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._abandoned = Event()
        # A daemon, because a server that never answers must not keep the process alive.
        self._thread = Thread(target=self._work, name="automc-mlflow", daemon=True)
        self._thread.start()

    def start(self, params: dict[str, Any], trials: Sequence[Trial], layers: Iterable[str] = ()) -> None:
        """Open or reopen the parent run, and send the `trials` that it lacks. `layers` are the untouched model's."""
        self._params, self._layers = dict(params), tuple(layers)
        self._jobs.put(partial(self._send, *trials))

    def record(self, trial: Trial) -> None:
        self._jobs.put(partial(self._send, trial))

    def finish(self, summary: Summary, timeout: float) -> str | None:
        """Close the parent run, with the run folder's report and best model. Returns a warning if any is unsent."""
        self._jobs.put(partial(self._close, summary))
        self._jobs.put(None)
        began = monotonic()
        while self._thread.is_alive() and (left := self._give_up_at(began, timeout) - monotonic()) > 0:
            self._thread.join(min(left, 1))
        if self._thread.is_alive():
            self._abandoned.set()
            late = monotonic() >= began + timeout
            cause = f"it took more than {timeout:.3g} s" if late else "it stopped answering"
        elif self._error:
            cause = one_line(without_credentials(str(self._error)))
        else:
            return None
        return f"MLflow at {without_credentials(self._uri)} {_UNSENT}, which is whole on disk: {cause}"

    def _give_up_at(self, began: float, timeout: float) -> float:
        # A file does not hang, and on a busy machine it takes long to create.
        stalled_at = math.inf if self._uri.startswith("sqlite:") else max(self._stalled_at, began + _PATIENCE_SECONDS)
        return min(began + timeout, stalled_at)

    def _progressed(self, next_bytes: int = 0) -> None:
        self._stalled_at = monotonic() + _PATIENCE_SECONDS + next_bytes / _SLOWEST_BYTES_PER_SECOND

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
        from automc.tracking._mlflow_parent import ParentRun
        from automc.tracking._mlflow_store import require_answer

        # The time that those imports take is not the server's.
        if self._stalled_at == math.inf:
            self._progressed()
        require_answer(self._uri)
        if self._parent is None:
            self._parent = ParentRun(self._uri, self._folder, self._experiment, self.run, self._progressed)
            self.run = self._parent.run
        return self._parent

    def _send(self, *trials: Trial) -> None:
        self._unsent |= {trial.number: trial for trial in trials}
        parent = self._open()
        for trial in list(self._unsent.values()):
            if self._abandoned.is_set():
                return
            try:
                parent.record(trial, self._layers)
                del self._unsent[trial.number]
            except Exception as error:
                # One trial that the store rejects must not hold back the rest.
                self._error = error
        parent.describe(self._params)

    def _close(self, summary: Summary) -> None:
        self._send()
        if not self._abandoned.is_set():
            self._open().close(summary)
