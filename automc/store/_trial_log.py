"""`trials.jsonl`. A record counts once its newline is written."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ConfigDict, with_config

from automc.core import Trial, from_json, to_json


# By default a diverged trial's NaN would be written as null, which does not read back as a number.
@with_config(ConfigDict(ser_json_inf_nan="strings"))
@dataclass(frozen=True)
class _Record:
    """One line of the log."""

    format: Literal[1]
    trial: Trial


def append_trial(path: Path, trial: Trial) -> None:
    line = to_json(_Record(1, trial)) + b"\n"
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):
            # A kill or a full disk tore the last line.
            file.truncate(path.read_bytes().rfind(b"\n") + 1)
        file.write(line)
        file.flush()
        os.fsync(file.fileno())


def read_trials(path: Path) -> list[Trial]:
    if not path.exists():
        return []
    *lines, _torn = path.read_bytes().split(b"\n")
    records = (from_json(_Record, line, f"{path}, line {index},") for index, line in enumerate(lines, start=1))
    return list({record.trial.number: record.trial for record in records}.values())
