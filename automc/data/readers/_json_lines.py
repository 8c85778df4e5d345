"""JSON Lines: an object on each line."""

import json
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from automc.core import InputError
from automc.data.readers._table import Table, in_columns, opened_as_text


def read_json_lines(path: Path) -> Table:
    def lines() -> Iterator[tuple[int, str]]:
        with opened_as_text(path) as file:
            yield from ((line, text) for line, text in enumerate(file, 1) if text.strip())

    def records() -> Iterator[dict[str, Any]]:
        return (_record(text, f"{path}, line {line}") for line, text in lines())

    def chunks(wanted: Sequence[str]) -> Iterator[Sequence[Any]]:
        return in_columns((list(map(record.get, wanted)) for record in records()), len(wanted))

    count = 0
    latest: dict[str, Any] = {}
    for record in records():
        latest |= record
        count += 1
    if not count:
        raise InputError(f"{path} is empty")
    return Table(path, list(latest), count, chunks, lambda row: f"{path}, line {next(islice(lines(), row, None))[0]}")


def _record(text: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{where}: each line must be one JSON object, but: {getattr(error, 'msg', error)}") from None
    if not isinstance(record, dict):
        raise InputError(f"{where}: each line must be one JSON object, not a {type(record).__name__}")
    return record


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return record
