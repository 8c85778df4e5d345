from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from automc.core import InputError
from automc.data._examples import Picture
from automc.data._memory import require_memory

# As Python objects, cells take about this many times the room that their text does.
_GROWTH = 8


@dataclass(frozen=True)
class Table:
    """One file of named columns, whatever its format."""

    path: Path
    names: Sequence[str]
    rows: int
    cells: Callable[[str], Sequence[Any]]
    """A column's, by its name. An empty cell is None, or blank text."""
    locate: Callable[[int], str]
    pictures: Callable[[], Iterator[Picture]] | None = None


@contextmanager
def opened_as_text(path: Path) -> Iterator[TextIO]:
    try:
        require_memory(_GROWTH * path.stat().st_size, f"Save {path} as Parquet, or use fewer rows.")
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
