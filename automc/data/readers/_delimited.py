"""CSV and TSV, as spreadsheets save them: with any common separator, a title, and empty rows and columns."""

import csv
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

from automc.core import InputError
from automc.data.readers._cells import spelt_number
from automc.data.readers._table import Table, in_columns, opened_as_text, plain_name

_SEPARATORS = ",;\t|"
_LINES_TO_JUDGE_BY = 50


def read_delimited(path: Path, wanted_names: Collection[str] = ()) -> Table:
    """Reads a CSV or TSV file, whose separator and header it detects.

    `wanted_names` are columns that the config names, which tell a table of one column from a title.
    """
    plain_names = set(map(plain_name, wanted_names))
    with opened_as_text(path) as file:
        first = list(islice(filter(str.strip, file), _LINES_TO_JUDGE_BY))
        separator = max(_SEPARATORS, key=lambda separator: _fit(first, separator))
        width = _fit(first, separator)[1]
        file.seek(0)
        if _has_one_column(first, separator, plain_names):
            separator, quoted = "\t", _is_strict_csv(file)
        else:
            quoted = separator != "\t" or not _has_bare_quotes(file, width)

    def rows(start: int) -> Iterator[tuple[int, list[str]]]:
        with opened_as_text(path) as file:
            yield from islice(_rows(file, separator, quoted, path), start, None)

    if not (top := [cells for _, cells in islice(rows(0), _LINES_TO_JUDGE_BY)]):
        raise InputError(f"{path} is empty")
    filled = [sum(map(bool, cells)) for cells in top]
    # A title, or a note above the header, fills only a cell or two.
    above = next(at for at, count in enumerate(filled) if 2 * count > max(filled))
    if max(map(len, top)) == 1:
        above = next((at for at, (cell,) in enumerate(top) if plain_name(cell) in plain_names), 0)
    header = top[above]
    count, places = _scan_rows(header, rows(above + 1), path)
    names = [header[at] for at in places]
    place_of = dict(zip(names, places, strict=True))

    def chunks(wanted: Sequence[str]) -> Iterator[Sequence[Any]]:
        chosen = [place_of[name] for name in wanted]
        picked = ([cells[at] if at < len(cells) else "" for at in chosen] for _, cells in rows(above + 1))
        return in_columns(picked, len(chosen))

    return Table(path, names, count, chunks, lambda row: f"{path}, line {next(rows(above + 1 + row))[0]}")


def _scan_rows(header: list[str], rows: Iterable[tuple[int, list[str]]], path: Path) -> tuple[int, list[int]]:
    """The number of rows, and the places of the columns that have a name or a value."""
    count, fewest = 0, len(header) - _blanks_at_the_end(header)
    empty = [at for at, name in enumerate(header) if not name]
    for line, cells in rows:
        if len(cells) < fewest or any(cells[len(header) :]):
            raise InputError(f"{path}, line {line}: the header has {len(header)} cells, but this row has {len(cells)}")
        empty = [at for at in empty if at >= len(cells) or not cells[at]]
        count += 1
    return count, sorted(set(range(len(header))) - set(empty))


def _fit(lines: list[str], separator: str) -> tuple[int, int]:
    """On how many lines the separator gives the same number of cells, and that number."""
    try:
        widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=separator))
    except csv.Error:
        widths = Counter()
    if separator == "\t":
        widths |= Counter(line.count("\t") + 1 for line in lines)
    return max(((count, width) for width, count in widths.items() if width > 1), default=(0, 0))


def _has_one_column(lines: list[str], separator: str, names: set[str]) -> bool:
    """Whether what looks like a separator is part of the cells: punctuation in texts, or a decimal comma."""

    def is_name(cell: str) -> bool:
        return plain_name(cell.strip().strip('"')) in names

    for at, line in enumerate(lines):
        if is_name(line):
            # A title may repeat the name of a column in the header below it.
            return not any(is_name(cell) for below in lines[at + 1 : at + 2] for cell in below.split(separator))
        if any(map(is_name, line.split(separator))):
            return False
    return len(lines) > 1 and separator not in lines[0] and all(spelt_number(line) is not None for line in lines[1:])


def _is_strict_csv(lines: Iterable[str]) -> bool:
    """Whether the quotes in one column make sense as syntax. If not, they are text."""
    try:
        deque(csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True), maxlen=0)
    except csv.Error:
        return False
    return True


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
