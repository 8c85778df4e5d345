import sys
from collections.abc import Callable
from pathlib import Path
from threading import Event, Thread
from time import monotonic
from typing import Self, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from automc.core import Summary, Trial
from automc.store import REPORT, TFLITE
from automc.tracking import _wording as wording

_RECENT_TRIALS = 6
# Half of the longest silence that is allowed, since a library's call may hold the interpreter's lock for the rest.
_HEARTBEAT_SECONDS = 15.0


class Progress:
    """A search in the terminal: a live view or plain lines on stderr, then the result on stdout."""

    def __init__(self, budget_seconds: float, spent: Callable[[], float], run_folder: Path) -> None:
        self._budget = budget_seconds
        self._spent = spent
        self._folder = run_folder
        # Both streams are bound now, because the engine points `sys`'s at its log while Ray runs.
        self._err = _console(sys.stderr)
        self._out = _console(sys.stdout)
        self._phase = "Starting"
        self._step = ""
        self._standing = ""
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
            Thread(target=self._beat, name="automc-heartbeat", daemon=True).start()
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
        _print(self._err, f"Warning: {text}", "yellow")

    def trial(self, trial: Trial, summary: Summary) -> None:
        line = _describe(trial, summary.metric or "score")
        self._recent = (*self._recent, line)[-_RECENT_TRIALS:]
        self._standing = wording.counts(summary.trials)
        if best := summary.best:
            self._standing += f" | best: trial {best.trial}, {wording.score(best.score)} at {best.speedup:.2f}×"
        self._announce(f"{line} | {self._standing}")

    def close(self, summary: Summary) -> None:
        self.__exit__()
        _print_result(self._out, summary, self._folder)

    def _beat(self) -> None:
        """Repeats the phase whenever plain lines have been silent for a while. The live view ticks by itself."""
        while not self._closed.wait(self._last_line_at + _HEARTBEAT_SECONDS - monotonic()):
            if monotonic() >= self._last_line_at + _HEARTBEAT_SECONDS:
                self._announce(f"{self._phase}{self._step} ...")

    def _time_left(self) -> str:
        return f"{wording.duration(self._budget - self._spent())} left"

    def _announce(self, line: str) -> None:
        self._last_line_at = monotonic()
        if not self._live.is_started:
            _print(self._err, f"[{self._time_left()}] {line}")

    def _view(self) -> Group:
        lines = [
            (f"{self._phase}{self._step} | {self._time_left()}", "bold"),
            *((f"  {line}", "dim") for line in self._recent),
        ]
        lines += [(self._standing, "")] if self._standing else []
        return Group(*(Text(line, style, no_wrap=True, overflow="ellipsis") for line, style in lines))


def print_status(summary: Summary, run_folder: Path) -> None:
    """A search in any state, for someone who has not been watching it."""
    console = _console(sys.stdout)
    if summary.budget_seconds:
        of = f" of {summary.budget_trials}" if summary.budget_trials else ""
        spent = f"{wording.duration(summary.seconds)} of {wording.duration(summary.budget_seconds)}"
        _print(console, f"{summary.name}: {summary.status} | {spent} | trials{of}: {wording.counts(summary.trials)}")
    _print_result(console, summary, run_folder)
    for warning in summary.warnings:
        _print(console, f"Warning: {warning}", "yellow")


def _print_result(console: Console, summary: Summary, folder: Path) -> None:
    _print(console, wording.verdict(summary), "bold")
    if rows := wording.comparison(summary):
        table = Table(rows[0][0], *(Column(name, justify="right") for name in rows[0][1:]), box=None)
        for row in rows[1:]:
            table.add_row(*map(wording.printable, row))
        console.print("", table, "")
        for line in wording.conditions(summary):
            _print(console, line, "dim")
    if summary.reason:
        _print(console, summary.reason)
    if summary.best:
        tflite = folder / summary.best.path / TFLITE
        _print(console, f"Model:  {tflite if tflite.exists() else tflite.with_name('model.onnx')}")
    if summary.status != "running" and (report := folder / REPORT).exists():
        _print(console, f"Report: {report}")


def _console(stream: TextIO) -> Console:
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def _print(console: Console, text: str, style: str = "") -> None:
    console.print(Text(wording.printable(text), style), soft_wrap=True)


def _describe(trial: Trial, metric: str) -> str:
    facts = []
    if trial.metrics:
        facts.append(f"{metric} {wording.score(trial.metrics.score)}{' (estimate)' if trial.estimate else ''}")
        facts += [wording.latency(trial.metrics.latency_ms), wording.size(trial.metrics.size_bytes)]
    if speedup := trial.speedup:
        facts.append(f"{speedup:.2f}×")
    if trial.error:
        facts.append(trial.error)
    state = trial.fidelity if trial.status == "completed" else trial.status
    return wording.one_line(f"trial {trial.number} ({state}) {', '.join(facts)}")
