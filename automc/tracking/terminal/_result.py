"""A search's result, in the terminal."""

import sys
from pathlib import Path
from typing import TextIO

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from automc.core import Summary
from automc.store import REPORT, RunFolder
from automc.tracking import _wording as wording

_MOST_REASONS = 4


def print_status(summary: Summary, run_folder: Path) -> None:
    """A search in any state, for someone who has not been watching it."""
    console = open_console(sys.stdout)
    if summary.budget_seconds:
        of = f" of {summary.budget_trials}" if summary.budget_trials else ""
        spent = f"{wording.duration(summary.seconds)} of {wording.duration(summary.budget_seconds)}"
        trials = f"trials{of}: {wording.counts(summary.trials)}"
        print_line(console, f"{summary.name}: {summary.status} | {spent} | {trials}")
    print_result(console, summary, run_folder)
    for warning in summary.warnings:
        print_line(console, f"Warning: {warning}", "yellow")


def print_result(console: Console, summary: Summary, folder: Path) -> None:
    verdict, *details = wording.outcome(summary)
    print_line(console, verdict, "bold")
    for line in details:
        print_line(console, line)
    if rows := wording.comparison(summary):
        table = Table(rows[0][0], *(Column(name, justify="right") for name in rows[0][1:]), box=None)
        for row in rows[1:]:
            table.add_row(*map(wording.printable, row))
        console.print("", table, "")
        unchanged = [*_staying("whole", summary.left_whole), *_staying("float", summary.left_float)]
        for line in [*wording.conditions(summary), *unchanged]:
            print_line(console, line, "dim")
    if summary.reason:
        print_line(console, summary.reason)
    if summary.best:
        print_line(console, f"Model:  {folder / RunFolder(folder).shipped_file(summary.best.path)}")
    if summary.status != "running" and (report := folder / REPORT).exists():
        print_line(console, f"Report: {report}")


def open_console(stream: TextIO) -> Console:
    """A console that takes users' text as it is, and not as markup."""
    return Console(file=stream, markup=False, emoji=False, highlight=False)


def print_line(console: Console, text: str, style: str = "") -> None:
    console.print(Text(wording.printable(text), style), soft_wrap=True)


def _staying(state: str, reasons: dict[str, str]) -> list[str]:
    groups = list(wording.by_reason(reasons).items())
    lines = [f"Stays {state}: {wording.first_few(names)} ({reason})" for reason, names in groups[:_MOST_REASONS]]
    if rest := sum(len(names) for _, names in groups[_MOST_REASONS:]):
        lines.append(f"Stays {state}: {rest} more, which the report lists")
    return [wording.one_line(line) for line in lines]
