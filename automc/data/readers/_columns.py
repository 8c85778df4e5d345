"""Chooses a table's columns by name, the same ones in every file, and turns tables into examples."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from automc.config import DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data.readers._cells import as_list, matrix, texts
from automc.data.readers._table import Table, plain_name
from automc.data.storage._store import require_memory

# As Python strings, short texts take about this many times the room that they do in a file.
_TEXT_GROWTH = 2


@dataclass(frozen=True)
class Columns:
    """The names of the columns that play each part."""

    labels: tuple[str, ...]
    features: tuple[str, ...]
    """Empty where the inputs are images or texts."""
    group: str | None
    texts: tuple[str, ...] = ()


def choose_columns(config: DataConfig, splits: Mapping[str, Sequence[Table]]) -> Columns:
    first, group = next(iter(splits.values()))[0], None
    try:
        labels = () if config.unlabelled else _matching(first, config.label, "data.label")
    except InputError:
        # Training data may lack labels where the validation data has them.
        labels = _matching(splits.get("validation", [first])[0], config.label, "data.label")
    if config.group:
        group = _named(first, config.group, "data.group")
    taken = {*labels, group}
    if config.text:
        return Columns(labels, (), group, tuple(_named(first, name, "data.text") for name in config.text))
    if config.features:
        if named := taken.intersection(config.features) - {group}:
            raise InputError(f"data.features names {named.pop()!r}, which is a label")
        candidates = _matching(first, config.features, "data.features")
    elif first.pictures:
        return Columns(labels, (), group)
    elif "" in first.names:
        raise InputError(
            f"{first.path} has a column with no name, perhaps of row numbers. Drop it, or set data.features"
        )
    else:
        candidates = tuple(first.names)
    if not (features := tuple(name for name in candidates if name not in taken)):
        raise InputError(f"{first.path} has no column of images or features, only: {_some(first.names)}")
    return Columns(labels, features, group)


def examples_of(tables: Sequence[Table], columns: Columns, is_train: bool, may_lack_labels: bool) -> Examples:
    starts = list(accumulate((table.rows for table in tables), initial=0))

    def locate(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return tables[index].locate(row - starts[index])

    present = {plain_name(name) for table in tables for name in table.names}
    lacks = may_lack_labels and present.isdisjoint(map(plain_name, columns.labels))
    label_names, group = () if lacks else columns.labels, columns.group if is_train else None
    keys = dict.fromkeys(label_names, "data.label") | dict.fromkeys(columns.texts, "data.text")
    if columns.texts:
        require_memory(_TEXT_GROWTH * sum(table.path.stat().st_size for table in tables), "Use fewer rows.")
    cells = _whole_columns(tables, keys | ({group: "data.group"} if group else {}))
    labels, groups = {name: cells[name] for name in label_names}, cells[group] if group else None
    if columns.texts:
        found = tuple(texts(cells[name], locate, f"the text {name!r}") for name in columns.texts)
        return Examples(starts[-1], labels, locate, texts=found, groups=groups)
    if not columns.features:
        for table in tables:
            if not table.pictures:
                raise InputError(f"{table.path} has no column of images among: {_some(table.names)}")
        return Examples(
            starts[-1],
            labels,
            locate,
            lambda: chain(*(each.pictures() for each in tables if each.pictures)),
            groups=groups,
        )
    rows = partial(_feature_rows, tables, columns.features)
    return Examples(starts[-1], labels, locate, rows=rows, features=columns.features, groups=groups)


def _whole_columns(tables: Sequence[Table], keys: Mapping[str, str]) -> dict[str, list[Any]]:
    """Reads whole columns, in one pass over each file. `keys` has the config's key for each name."""
    found: dict[str, list[Any]] = {name: [] for name in keys}
    for table in tables if keys else ():
        for chunk in table.chunks([_named(table, name, key) for name, key in keys.items()]):
            for column, cells in zip(found.values(), chunk, strict=True):
                column += as_list(cells)
    return found


def _feature_rows(tables: Sequence[Table], features: Sequence[str]) -> Iterator[np.ndarray]:
    def as_numbers(table: Table, start: int, chunk: Sequence[Any]) -> np.ndarray:
        return matrix(chunk, lambda row: table.locate(start + row), features)

    for table in tables:
        start = 0
        for chunk in table.chunks([_named(table, name, "data.features") for name in features]):
            yield as_numbers(table, start, chunk)
            start += len(chunk[0])


def _named(table: Table, name: str, key: str) -> str:
    found = table.columns_named(name)
    if len(found) > 1:
        raise InputError(f"{table.path} has {len(found)} columns named {name!r}")
    if not found:
        raise InputError(f"{table.path} has no column {name!r}. Set {key} to one of: {_some(table.names)}")
    return found[0]


def _matching(table: Table, patterns: Sequence[str], key: str) -> tuple[str, ...]:
    names: list[str] = []
    for pattern in patterns:
        # Brackets are literal, since headers hold units such as `mass [kg]`.
        glob = plain_name(pattern).replace("[", "[[]")
        found = []
        if {"*", "?"} & set(pattern) and pattern not in table.columns_named(pattern):
            found = [name for name in table.names if fnmatchcase(plain_name(name), glob)]
        names += found or [_named(table, pattern, key)]
    return tuple(dict.fromkeys(names))


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"{name:.60}" for name in (names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]))
