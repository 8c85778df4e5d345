"""CSV and TSV, as spreadsheets save them: with any common separator, a title, and empty rows and columns."""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import dropwhile, islice
from pathlib import Path

from automc.core import InputError
from automc.data._table import Table, opened_as_text

_SEPARATORS = ",;\t|"
_LINES_TO_JUDGE_BY = 50


def read_delimited(path: Path) -> Table:
    with opened_as_text(path) as file:
        first = list(islice(filter(str.strip, file), _LINES_TO_JUDGE_BY))
        separator = max(_SEPARATORS, key=lambda separator: _fit(first, separator))
        file.seek(0)
        quoted = separator != "\t" or not _has_bare_quotes(file, _fit(first, separator)[1])
        file.seek(0)
        rows = list(_rows(file, separator, quoted, path))
    if not rows:
        raise InputError(f"{path} is empty")
    filled = [sum(map(bool, cells)) for _, cells in rows[:_LINES_TO_JUDGE_BY]]
    # A title, or a note above the header, fills only a cell or two.
    start = next(at for at, count in enumerate(filled) if 2 * count > max(filled))
    (_, header), *rows = rows[start:]
    for line, cells in rows:
        if len(cells) < len(header) - _blanks_at_the_end(header) or any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: the header has {len(header)} cells, but this row has {len(cells)}")

    def column(at: int) -> list[str]:
        return [cells[at] if at < len(cells) else "" for _, cells in rows]

    places = [at for at, name in enumerate(header) if name or any(column(at))]
    names = [header[at] for at in places]
    return Table(
        path,
        names,
        len(rows),
        lambda name: column(places[names.index(name)]),
        lambda row: f"{path}, line {rows[row][0]}",
    )


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """On how many lines the separator gives the same number of cells, and that number."""
    try:
        widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=separator))
    except csv.Error:
        widths = Counter()
    if separator == "\t":
        widths |= Counter(line.count("\t") + 1 for line in lines)
    return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))


def _has_bare_quotes(lines: Iterable[str], width: int) -> bool:
    """GLUE's TSV files quote nothing: each line is a whole row, and some make no sense if quotes are syntax."""
    found = False
    for line in dropwhile(lambda line: line.count("\t") + 1 != width, filter(str.strip, lines)):
        if line.count("\t") + 1 != width:
            return False
        if not found and '"' in line:
            try:
                found = len(next(csv.reader([line], delimiter="\t", skipinitialspace=True, strict=True))) != width
            except csv.Error:
                found = True
    return found


def _rows(lines: Iterable[str], separator: str, quoted: bool, path: Path) -> Iterator[tuple[int, list[str]]]:
    # Strictly, or a quote that is never closed would swallow the rows after it.
    reader = csv.reader(
        lines, delimiter=separator, quotechar='"' if quoted else None, skipinitialspace=True, strict=True
    )
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                yield reader.line_num, stripped
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _blanks_at_the_end(cells: list[str]) -> int:
    return next(at for at, cell in enumerate(reversed(cells)) if cell)
