"""Reads numbers, texts and class labels from cells, which may hold them as text."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np

from automc.core import InputError

_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_NUMBER = re.compile(r"[-+]?(\d{1,30}([.,]\d{0,30})?|[.,]\d{1,30})([eE][-+]?\d{1,3})?")
# With a leading zero it is a code, and a comma before three digits may separate thousands. Both stay text.
_CODE_OR_AMBIGUOUS = re.compile(r"[-+]?(0\d+|[1-9]\d{0,2},\d{3})")
_LARGEST_LABEL = 10**18
_WITH_COMMA = re.compile(r"[-+]?[0-9.]*,[0-9.,]+([eE][-+]?[0-9]+)?")
_NUMERIC = (str, int, float, Decimal)
_LARGEST = float(np.finfo(np.float32).max)


def as_list(cells: Sequence[Any] | np.ndarray) -> list[Any]:
    """The cells, as Python's own values."""
    return cells.tolist() if isinstance(cells, np.ndarray) else list(cells)


def numbers(cells: Sequence[Any] | np.ndarray, locate: Callable[[int], str], name: str) -> np.ndarray:
    """One column, as float32. `name` is the column's, for an error."""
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


def matrix(columns: Sequence[Any], locate: Callable[[int], str], names: Sequence[str]) -> np.ndarray:
    """Columns of features, as rows of float32. One call converts them all, which keeps a wide table quick."""
    with suppress(ValueError, TypeError, OverflowError):
        values = np.array(columns, np.float64)
        if values.ndim == 2 and (np.abs(values) <= _LARGEST).all():
            return np.ascontiguousarray(values.T, np.float32)
    named = zip(columns, names, strict=True)
    return np.column_stack([numbers(cells, locate, f"the feature {name!r}") for cells, name in named])


def spelt_number(text: str) -> Decimal | None:
    """The number that a label spells, with a decimal point or a decimal comma."""
    plain = normalize("NFKC", text).strip().replace("\N{MINUS SIGN}", "-")
    return Decimal(plain.replace(",", ".")) if _NUMBER.fullmatch(plain) else None


def class_label(cell: Any) -> Any:
    """A whole number is an integer however it is spelt, as it would be in Parquet. Any other cell stays as it is."""
    number = cell
    if isinstance(cell, str) and not _CODE_OR_AMBIGUOUS.fullmatch(cell):
        number = spelt_number(cell)
    if isinstance(number, Decimal) and abs(number) < _LARGEST_LABEL and number == int(number):
        return int(number)
    return cell


def is_class(cell: Any) -> bool:
    """Whether a cell is an output index, or text that is no number."""
    number = _number(cell)
    return (number >= 0 and number.is_integer()) or (isinstance(cell, str) and np.isnan(number))


def _number(cell: Any) -> float:
    try:
        return float(cell) if isinstance(cell, _NUMERIC) else np.nan
    except (ValueError, OverflowError):
        if not isinstance(cell, str):
            return np.nan
    # Such as a typeset minus sign, or full-width digits.
    if "," not in cell and (number := spelt_number(cell)) is not None:
        return float(number)
    return _TRUTHS.get(cell.lower(), np.nan)


def _complaint(cell: Any) -> str:
    if cell is None or cell == "":
        return "is empty"
    if isinstance(cell, str) and _WITH_COMMA.fullmatch(cell):
        return f"is {cell!r:.60}, whose comma is ambiguous. Write decimals with a point, and no thousands separator"
    return f"is {cell!r:.60}, not a finite number"
