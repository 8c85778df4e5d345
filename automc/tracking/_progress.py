import sys
from collections.abc import Callable
from pathlib import Path
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from automc.core import Summary, Trial
from automc.tracking import _wording as wording

_RECENT_TRIALS = 6


class Progress:
    """A search in the terminal: a live view or plain lines on stderr, then the result on stdout."""

    def __init__(self, budget_seconds: float, spent: Callable[[], float], run_folder: Path) -> None:
        self._budget = budget_seconds
        self._spent = spent
        self._folder = run_folder
        # Both streams are bound now, because the engine points `sys`'s at its log while Ray runs.
        self._err = Console(file=sys.stderr, markup=False, emoji=False, highlight=False)
        self._out = Console(file=sys.stdout, markup=False, emoji=False, highlight=False)
        self._phase = "Starting"
        self._standing = ""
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
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def phase(self, text: str) -> None:
        self._phase = wording.one_line(text)
        self._announce(self._phase)

    def warn(self, text: str) -> None:
        _print(self._err, f"Warning: {text}", "yellow")

    def trial(self, trial: Trial, summary: Summary) -> None:
        line = _describe(trial, summary.metric or "score")
        self._recent = (*self._recent, line)[-_RECENT_TRIALS:]
        self._standing = wording.counts(summary.trials)
        if best := summary.best:
            self._standing += f" | best: trial {best.trial}, {best.score:.2f} at {best.speedup:.2f}×"
        self._announce(f"{line} | {self._standing}")

    def close(self, summary: Summary) -> None:
        self._live.stop()
        _print(self._out, wording.verdict(summary), "bold")
        if rows := wording.comparison(summary):
            table = Table(rows[0][0], *(Column(name, justify="right") for name in rows[0][1:]), box=None)
            for row in rows[1:]:
                table.add_row(*map(wording.printable, row))
            self._out.print("", table, "")
        if summary.reason:
            _print(self._out, summary.reason)
        if summary.best:
            _print(self._out, f"Model:  {self._folder / summary.best.path / 'model.onnx'}")
        _print(self._out, f"Report: {self._folder / 'report.html'}")

    def _time_left(self) -> str:
        return f"{wording.duration(self._budget - self._spent())} left"

    def _announce(self, line: str) -> None:
        if not self._live.is_started:
            _print(self._err, f"[{self._time_left()}] {line}")

    def _view(self) -> Group:
        lines = [(f"{self._phase} | {self._time_left()}", "bold"), *((f"  {line}", "dim") for line in self._recent)]
        lines += [(self._standing, "")] if self._standing else []
        return Group(*(Text(line, style, no_wrap=True, overflow="ellipsis") for line, style in lines))


def _print(console: Console, text: str, style: str = "") -> None:
    console.print(Text(wording.printable(text), style), soft_wrap=True)


def _describe(trial: Trial, metric: str) -> str:
    facts = []
    if trial.metrics:
        facts.append(f"{metric} {trial.metrics.score:.2f}{' (estimate)' if trial.estimate else ''}")
        facts += [wording.latency(trial.metrics.latency_ms), wording.size(trial.metrics.size_bytes)]
    if speedup := trial.speedup:
        facts.append(f"{speedup:.2f}×")
    if trial.error:
        facts.append(trial.error)
    state = trial.fidelity if trial.status == "completed" else trial.status
    return wording.one_line(f"trial {trial.number} ({state}) {', '.join(facts)}")
