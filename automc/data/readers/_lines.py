"""Plain text, with an example on each line."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from automc.core import InputError
from automc.data.readers._table import Table, opened_as_text
from automc.data.storage._store import require_memory


def read_lines(path: Path, names: Sequence[str]) -> Table:
    """A text file as a table. Each of the named columns holds the lines."""
    lines = {number: line for number, line in enumerate(stripped_lines(path), 1) if line.strip()}
    return table_in_memory(path, {name: list(lines.values()) for name in names}, [f"line {number}" for number in lines])


def stripped_lines(path: Path) -> list[str]:
    with opened_as_text(path) as file:
        require_memory(2 * path.stat().st_size, "Use fewer texts.")
        return [line.strip(" \t\r\n") for line in file]


def table_in_memory(path: Path, columns: Mapping[str, list[Any]], places: Sequence[str]) -> Table:
    """A table of columns that are already read. `places` say where in the file each row is."""
    if not places:
        raise InputError(f"{path} is empty")
    return Table(
        path,
        list(columns),
        len(places),
        lambda wanted: iter([[columns[name] for name in wanted]]),
        lambda row: f"{path}, {places[row]}",
    )
