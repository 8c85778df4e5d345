import json
from pathlib import Path
from typing import Any

from automc.core import InputError
from automc.data._table import Table, opened_as_text


def read_json_lines(path: Path) -> Table:
    """An object on each line."""
    with opened_as_text(path) as file:
        found = {line: _record(text, f"{path}, line {line}") for line, text in enumerate(file, 1) if text.strip()}
    lines, records = list(found), list(found.values())
    if not records:
        raise InputError(f"{path} is empty")
    return Table(
        path,
        list(dict.fromkeys(name for record in records for name in record)),
        len(records),
        lambda name: [record.get(name) for record in records],
        lambda row: f"{path}, line {lines[row]}",
    )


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
