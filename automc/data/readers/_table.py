"""The interface that every format of table is read through."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TextIO
from unicodedata import normalize

from automc.core import InputError
from automc.data._examples import Picture

_CELLS_IN_A_CHUNK = 100_000


@dataclass(frozen=True)
class Table:
    """One file of named columns, whatever its format."""

    path: Path
    names: Sequence[str]
    rows: int
    chunks: Callable[[Sequence[str]], Iterator[Sequence[Any]]]
    """Reads the file again: the named columns, for some rows at a time. An empty cell is None, or blank text."""
    locate: Callable[[int], str]
    """It may read the file again, so it is for errors only."""
    pictures: Callable[[], Iterator[Picture]] | None = None
    tag_names: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For columns that hold lists of numbers, what the file says that the numbers stand for."""

    def columns_named(self, name: str) -> list[str]:
        """Letter case counts only where two columns differ in nothing else."""
        alike = self._by_plain_name.get(plain_name(name), [])
        return [each for each in alike if each == name] or alike

    @cached_property
    def _by_plain_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in self.names:
            found.setdefault(plain_name(name), []).append(name)
        return found


def plain_name(name: str) -> str:
    return normalize("NFC", name).strip().casefold()


def rows_in_a_chunk(columns: int) -> int:
    return max(_CELLS_IN_A_CHUNK // columns, 1)


def in_columns(rows: Iterator[list[Any]], width: int) -> Iterator[Sequence[Any]]:
    while chunk := list(islice(rows, rows_in_a_chunk(width))):
        yield list(zip(*chunk, strict=True))


@contextmanager
def opened_as_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
