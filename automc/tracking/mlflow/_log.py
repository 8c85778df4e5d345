"""The search's end of its MLflow record. MLflow itself is imported only by the worker."""

import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from multiprocessing import Pipe
from pathlib import Path
from threading import Thread
from time import monotonic
from typing import Any, Self

from automc.config import load_config, without_credentials
from automc.core import MlflowRun, Summary, Trial
from automc.store import RunFolder
from automc.tracking._trials import comparable
from automc.tracking.mlflow._location import Destination, check_destination, default_uri
from automc.tracking.mlflow._worker import serve
from automc.tracking.report._page import write_report

_UNSENT = "lacks part of this search"
_LONGEST_RESEND_SECONDS = 600.0
_WORKER = "from automc.tracking.mlflow._worker import main; main()"


class MlflowLog:
    """Copies a search into MLflow through a background worker, so that MLflow can neither stall nor fail it.

    Make it early: the worker spends seconds on imports, and writes nothing before `start` or `record`.
    What cannot be sent is tried again with each later trial, at the finish, and on resume.
    """

    def __init__(
        self, uri: str | None, run_folder: Path, name: str, previous: MlflowRun | None, experiment: str | None = None
    ) -> None:
        folder = run_folder.resolve()
        self._uri = uri or default_uri(folder)
        destination = Destination(self._uri, experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or name, folder)
        check_destination(destination)
        self._run = previous
        self._connection, theirs = Pipe()
        self._process = None
        if "mlflow" in sys.modules:
            Thread(target=serve, args=(theirs,), name="automc-mlflow", daemon=True).start()
        else:
            # A process keeps MLflow's imports off this interpreter's lock, and out of its memory and its logging.
            # In a session of its own, it outlasts a Ctrl-C and can record the interruption.
            with theirs:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _WORKER],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
        self._send(destination, previous)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()
        if self._process:
            self._process.kill()
            self._process.wait()

    @property
    def run(self) -> MlflowRun | None:
        """The parent run. `previous` stands until the store answers, so that an outage does not lose it."""
        with suppress(EOFError, OSError):
            if self._connection.poll():
                self._run = self._connection.recv()
        return self._run

    def start(self, params: dict[str, Any], trials: Sequence[Trial], layers: Iterable[str] = ()) -> None:
        """Open or reopen the parent run, and send the `trials` that it lacks. `layers` are the untouched model's."""
        self._send("start", params, trials, tuple(layers))

    def record(self, trial: Trial) -> None:
        self._send("record", trial)

    def finish(self, summary: Summary, timeout: float) -> str | None:
        """Close the parent run, with the run folder's report and best model. Returns a warning if any is unsent."""
        with self:
            self._send("finish", summary)
            cause = self._wait(timeout)
        if cause is None:
            return None
        return f"MLflow at {without_credentials(self._uri)} {_UNSENT}, which is whole on disk: {cause}"

    def _send(self, *message: object) -> None:
        # `finish` reports a worker that has died.
        with suppress(OSError):
            self._connection.send(message)

    def _wait(self, timeout: float) -> str | None:
        """Why the record is incomplete, if it is."""
        deadline = monotonic() + timeout
        try:
            while self._connection.poll(max(deadline - monotonic(), 0)):
                answer = self._connection.recv()
                if not isinstance(answer, MlflowRun):
                    return answer
                self._run = answer
        except (EOFError, OSError):
            return "the process that writes it ended early"
        return f"it took more than {timeout:.3g} s"


def send_unsent(folder: RunFolder, uri: str | None, experiment: str | None = None) -> Summary | None:
    """Makes up for a store that was down when a search finished. The caller holds the claim.

    Returns the folder's summary, which keeps its warning only if the store still fails.
    """
    summary = folder.summary()
    if summary is None or not any(map(_says_unsent, summary.warnings)):
        return summary
    summary = replace(summary, warnings=tuple(warning for warning in summary.warnings if not _says_unsent(warning)))
    trials = folder.trials()
    write_report(folder, summary)
    params = load_config(folder.path / "config.yaml").model_dump(mode="json", exclude_none=True)
    layers = next((trial.policy.layers for trial in trials if trial.number == 0), ())
    with MlflowLog(uri, folder.path, summary.name, summary.mlflow, experiment) as log:
        log.start(params, [comparable(trial, summary) for trial in trials if trial.number], layers)
        if warning := log.finish(summary, _LONGEST_RESEND_SECONDS):
            summary = replace(summary, warnings=(*summary.warnings, warning))
    summary = replace(summary, mlflow=log.run)
    folder.write_summary(summary)
    return summary


def _says_unsent(warning: str) -> bool:
    return warning.startswith("MLflow at ") and _UNSENT in warning
