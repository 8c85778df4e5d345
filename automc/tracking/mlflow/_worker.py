"""The worker that writes a search's record to MLflow, in a process or a thread of its own."""

import gc
import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from threading import Event, Thread
from time import monotonic
from typing import TYPE_CHECKING, Any

from automc.config import without_credentials
from automc.core import MlflowRun, Summary, Trial
from automc.tracking._trials import comparable
from automc.tracking._wording import one_line
from automc.tracking.mlflow._location import Destination

if TYPE_CHECKING:
    from automc.tracking.mlflow._parent import ParentRun

_PATIENCE_SECONDS = 20.0
_SLOWEST_BYTES_PER_SECOND = 1e6


def main() -> None:
    # Collecting as often as by default adds a fifth to MLflow's imports, and nothing here is large.
    gc.set_threshold(100_000)
    serve(Connection(0))
    # The search has ended or died. A call that still waits for a server must not keep this process alive.
    os._exit(0)


def serve(connection: Connection) -> None:
    """Takes `MlflowLog`'s messages. Answers with the parent run once it is open, and last with why any is unsent."""
    with connection, suppress(EOFError, OSError):
        destination, previous = connection.recv()
        writer = _Writer(destination, previous, connection.send)
        try:
            while (message := connection.recv())[0] != "finish":
                writer.submit(writer.start if message[0] == "start" else writer.record, *message[1:])
            # Anything more to read is the end of the connection.
            connection.send(writer.finish(message[1], hung_up=connection.poll))
        finally:
            writer.abandon()


class _Writer:
    """Makes MLflow's blocking calls on a thread, so that messages are always read and a hung server is noticed."""

    def __init__(
        self, destination: Destination, previous: MlflowRun | None, opened: Callable[[MlflowRun], None]
    ) -> None:
        self._destination, self._previous, self._opened = destination, previous, opened
        self._params: dict[str, Any] = {}
        self._layers: Sequence[str] = ()
        self._trials: dict[int, Trial] = {}
        self._unsent: set[int] = set()
        self._parent: ParentRun | None = None
        self._error: Exception | None = None
        self._stalled_at = math.inf
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._abandoned = Event()
        self._thread = Thread(target=self._work, name="automc-mlflow-writer", daemon=True)
        self._thread.start()
        self.submit(_import_mlflow)

    def submit(self, job: Callable[..., None], *arguments: object) -> None:
        self._jobs.put(partial(job, *arguments))

    def start(self, params: dict[str, Any], trials: Sequence[Trial], layers: Sequence[str]) -> None:
        self._params, self._layers = params, layers
        self.record(*trials)

    def record(self, *trials: Trial, summary: Summary | None = None) -> None:
        """Sends these trials, and any that could not be sent before."""
        self._trials |= {trial.number: trial for trial in trials}
        self._unsent |= {trial.number for trial in trials}
        parent = self._open()
        for number in sorted(self._unsent):
            if self._abandoned.is_set():
                return
            try:
                parent.record(self._trials[number], self._layers, summary)
                self._unsent.remove(number)
            except Exception as error:
                # One trial that the store rejects must not hold back the rest.
                self._error = error
        parent.describe(self._params)

    def finish(self, summary: Summary, hung_up: Callable[[], bool]) -> str | None:
        """Waits for every job, and returns why the record is incomplete, if it is."""
        self.submit(self._close, summary)
        self._jobs.put(None)
        # A file does not hang, and on a busy machine it takes long to create.
        is_file = self._destination.uri.startswith("sqlite:")
        earliest = math.inf if is_file else monotonic() + _PATIENCE_SECONDS
        while self._thread.is_alive():
            if hung_up() or monotonic() > max(self._stalled_at, earliest):
                return "it stopped answering"
            self._thread.join(0.2)
        return one_line(without_credentials(str(self._error))) if self._error else None

    def abandon(self) -> None:
        self._abandoned.set()
        self._jobs.put(None)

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
        from automc.tracking.mlflow._parent import ParentRun
        from automc.tracking.mlflow._store import require_answer

        # The time that the imports took is not the server's.
        if self._stalled_at == math.inf:
            self._progressed()
        require_answer(self._destination.uri)
        if self._parent is None:
            self._parent = ParentRun(self._destination, self._previous, self._trials.keys(), self._progressed)
            self._opened(self._parent.run)
        return self._parent

    def _progressed(self, next_bytes: int = 0) -> None:
        self._stalled_at = monotonic() + _PATIENCE_SECONDS + next_bytes / _SLOWEST_BYTES_PER_SECOND

    def _close(self, summary: Summary) -> None:
        # The final timing of the baseline changes every trial's latency, as it does in `trials.csv`.
        self.record(*(comparable(trial, summary) for trial in self._trials.values()), summary=summary)
        if not self._abandoned.is_set():
            self._open().close(summary)


def _import_mlflow() -> None:
    """Takes seconds, which pass while the search is still loading its model."""
    import automc.tracking.mlflow._parent  # noqa: F401
