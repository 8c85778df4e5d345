"""A command's progress, as it runs."""

import sys
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from time import monotonic
from typing import Self

from rich.console import Group
from rich.live import Live
from rich.text import Text

from automc.core import Summary, Trial
from automc.tracking import _wording as wording
from automc.tracking.terminal._result import open_console, print_line, print_result

_RECENT_TRIALS = 6
# Half of the longest silence that is allowed, since a library's call may hold the interpreter's lock for the rest.
_HEARTBEAT_SECONDS = 15.0


class Progress:
    """A search in the terminal: a live view or plain lines on stderr, then the result on stdout.

    Without a budget, it shows the time spent instead of the time left.
    """

    def __init__(self, budget_seconds: float | None, spent: Callable[[], float], run_folder: Path) -> None:
        self._budget = budget_seconds
        self._spent = spent
        self._folder = run_folder
        # Both streams are bound now, because the engine points `sys`'s at its log while Ray runs.
        self._err = open_console(sys.stderr)
        self._out = open_console(sys.stdout)
        self._phase = "Starting"
        self._step = ""
        self._totals = ""
        self._last_line_at = monotonic()
        self._closed = Event()
        self._recent: tuple[str, ...] = ()
        self._live = Live(
            console=self._err,
            get_renderable=self._view,
            refresh_per_second=1,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def __enter__(self) -> Self:
        if self._err.is_interactive:
            self._live.start(refresh=True)
        else:
            Thread(target=self._heartbeat, name="automc-heartbeat", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._live.stop()

    def phase(self, text: str) -> None:
        self._phase, self._step = wording.one_line(text), ""
        self._announce(self._phase)

    def step(self, done: int, total: int) -> None:
        """Notes how far the phase has come. It prints nothing, so it may be called often."""
        self._step = f", {done} of {total}"

    def warn(self, text: str) -> None:
        print_line(self._err, f"Warning: {text}", "yellow")

    def trial(self, trial: Trial, summary: Summary) -> None:
        line = _describe(trial, summary.metric or "score")
        self._recent = (*self._recent, line)[-_RECENT_TRIALS:]
        self._totals = wording.counts(summary.trials)
        if best := summary.best:
            self._totals += f" | best: trial {best.trial}, {wording.score(best.score)} at {best.speedup:.2f}×"
        self._announce(f"{line} | {self._totals}")

    def close(self, summary: Summary) -> None:
        self.__exit__()
        print_result(self._out, summary, self._folder)

    def _heartbeat(self) -> None:
        """Repeats the phase whenever plain lines have been silent for a while. The live view ticks by itself."""
        while not self._closed.wait(self._last_line_at + _HEARTBEAT_SECONDS - monotonic()):
            if monotonic() >= self._last_line_at + _HEARTBEAT_SECONDS:
                self._announce(f"{self._phase}{self._step} ...")

    def _time(self) -> str:
        if self._budget is None:
            return wording.duration(self._spent())
        return f"{wording.duration(self._budget - self._spent())} left"

    def _announce(self, line: str) -> None:
        self._last_line_at = monotonic()
        if not self._live.is_started:
            print_line(self._err, f"[{self._time()}] {line}")

    def _view(self) -> Group:
        lines = [
            (f"{self._phase}{self._step} | {self._time()}", "bold"),
            *((f"  {line}", "dim") for line in self._recent),
        ]
        if self._totals:
            lines.append((self._totals, ""))
        return Group(*(Text(line, style, no_wrap=True, overflow="ellipsis") for line, style in lines))


def _describe(trial: Trial, metric: str) -> str:
    facts = []
    if trial.metrics:
        facts.append(f"{metric} {wording.score(trial.metrics.score)}{' (estimate)' if trial.estimate else ''}")
        facts += [wording.latency(trial.metrics.latency_ms), wording.size(trial.metrics.size_bytes)]
    if speedup := trial.speedup:
        facts.append(f"{speedup:.2f}×")
    if trial.error:
        facts.append(trial.error)
    state: str = trial.status
    if trial.status == "completed":
        state = trial.point.get("preset", "plain int8") if trial.is_reference else trial.fidelity
    return wording.one_line(f"trial {trial.number} ({state}) {', '.join(facts)}")
