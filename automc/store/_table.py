"""`trials.csv`."""

import csv
import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from automc.core import Trial

_COLUMNS = (
    *("trial", "status", "reward", "score", "latency_ms", "macs", "params", "size_bytes"),
    *("fidelity", "estimate", "met", "origin", "parent", "divergence", "speedup", "seconds", "error"),
)


def render_table(trials: Sequence[Trial]) -> str:
    overrides = sorted({key for trial in trials for key in trial.policy.overrides})
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, [*_COLUMNS, *overrides]))
    for trial in sorted(trials, key=lambda trial: trial.number):
        facts = vars(trial) | {"trial": trial.number, "speedup": trial.speedup}
        facts |= asdict(trial.metrics) if trial.metrics else {}
        writer.writerow(map(_cell, [*map(facts.get, _COLUMNS), *map(trial.policy.overrides.get, overrides)]))
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return json.dumps(value)
    # A spreadsheet would run such text as a formula.
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return "'" + value
    return value
