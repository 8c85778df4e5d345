"""`trials.csv`: a row for each trial."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from automc.core import Trial

_COLUMNS = (
    *("trial", "status", "reward", "score", "latency_ms", "macs", "params", "size_bytes"),
    *("fidelity", "estimate", "met", "origin", "parent", "divergence", "speedup", "seconds", "error", "hardware"),
)


def render_table(trials: Sequence[Trial]) -> str:
    overrides = sorted({key for trial in trials for key in trial.policy.overrides})
    header = list(map(_cell, [*_COLUMNS, *overrides]))
    return _csv([header, *(_row(trial, header) for trial in sorted(trials, key=lambda trial: trial.number))])


def append_row(path: Path, trial: Trial) -> bool:
    if not path.is_file():
        return False
    with path.open(newline="", encoding="utf-8", errors="replace") as text:
        header = next(csv.reader(text), [])
    if tuple(header[: len(_COLUMNS)]) != _COLUMNS or not set(map(_cell, trial.policy.overrides)) <= set(header):
        return False
    with path.open("a+b") as file:
        file.seek(-1, io.SEEK_END)
        if file.read(1) != b"\n":
            # A kill or a full disk tore the last row.
            return False
        file.write(_csv([_row(trial, header)]).encode())
    return True


def _row(trial: Trial, header: Sequence[str]) -> list[Any]:
    facts = vars(trial) | {"trial": trial.number, "speedup": trial.speedup}
    facts |= asdict(trial.metrics) if trial.metrics else {}
    overrides = {_cell(key): value for key, value in trial.policy.overrides.items()}
    values = [facts.get(name) for name in _COLUMNS] + [overrides.get(name) for name in header[len(_COLUMNS) :]]
    return [_cell(value) for value in values]


def _csv(rows: Iterable[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value
