"""Reads numbers, texts and class labels from cells, which may hold them as text."""

import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from automc.core import InputError

_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
# With a leading zero it is a code, which is text.
_WHOLE = re.compile(r"[-+]?(0|[1-9][0-9]{0,17})([.,]0{0,2})?")
_WITH_COMMA = re.compile(r"[-+]?[0-9.]*,[0-9.,]+([eE][-+]?[0-9]+)?")
_NUMERIC = (str, int, float, Decimal)
_LARGEST = float(np.finfo(np.float32).max)


def as_list(cells: Sequence[Any] | np.ndarray) -> list[Any]:
    """Of Python's own values."""
    return cells.tolist() if isinstance(cells, np.ndarray) else list(cells)


def numbers(cells: Sequence[Any] | np.ndarray, locate: Callable[[int], str], name: str) -> np.ndarray:
    """As float32. `name` is the column's, for an error."""
    if isinstance(cells, np.ndarray):
        values = cells.astype(np.float64)
    else:
        values = np.fromiter(map(_number, cells), np.float64, len(cells))
    if len(bad := np.flatnonzero(~(np.abs(values) <= _LARGEST))):
        raise InputError(f"{locate(int(bad[0]))}: {name} {_complaint(as_list(cells)[bad[0]])}")
    return values.astype(np.float32)


def texts(cells: Sequence[Any], locate: Callable[[int], str], name: str) -> list[str]:
    for row, cell in enumerate(cells):
        if not isinstance(cell, str) or not cell.strip():
            complaint = "is empty" if cell is None or isinstance(cell, str) else f"is {cell!r:.60}, not text"
            raise InputError(f"{locate(row)}: {name} {complaint}")
    return list(cells)


def class_label(cell: Any) -> Any:
    """Text that spells a whole number is that number, as it would be in Parquet."""
    whole = _WHOLE.fullmatch(cell) if isinstance(cell, str) else None
    return int(cell[: whole.end(1)]) if whole else cell


def is_class(cell: Any) -> bool:
    """An output index, or text that is no number."""
    number = _number(cell)
    return (number >= 0 and number.is_integer()) or (isinstance(cell, str) and np.isnan(number))


def _number(cell: Any) -> float:
    try:
        return float(cell) if isinstance(cell, _NUMERIC) else np.nan
    except (ValueError, OverflowError):
        return _TRUTHS.get(cell.lower(), np.nan) if isinstance(cell, str) else np.nan


def _complaint(cell: Any) -> str:
    if cell is None or cell == "":
        return "is empty"
    if isinstance(cell, str) and _WITH_COMMA.fullmatch(cell):
        return f"is {cell!r:.60}, whose comma is ambiguous. Write decimals with a point, and no thousands separator"
    return f"is {cell!r:.60}, not a finite number"
