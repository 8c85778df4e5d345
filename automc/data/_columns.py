"""Chooses a table's columns by name, the same ones in every file, and turns tables into examples."""

import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import accumulate, chain
from typing import Any

import numpy as np

from automc.config import DataConfig
from automc.core import InputError
from automc.data._cells import numbers, texts
from automc.data._examples import Examples
from automc.data._memory import require_memory
from automc.data._table import Table

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|index|idx|row|no)|unnamed: 0)|.*[a-z](Id|ID)")
_FEWEST_ROWS_FOR_AN_ID = 10


@dataclass(frozen=True)
class Columns:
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

    def cells(name: str, key: str) -> list[Any]:
        return [cell for table in tables for cell in table.cells(_named(table, name, key))]

    present = {_plain(name) for table in tables for name in table.names}
    lacks = may_lack_labels and present.isdisjoint(map(_plain, columns.labels))
    labels = {} if lacks else {name: cells(name, "data.label") for name in columns.labels}
    groups = cells(columns.group, "data.group") if columns.group and is_train else None
    if columns.texts:
        found = tuple(texts(cells(name, "data.text"), locate, f"the text {name!r}") for name in columns.texts)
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
    require_memory(4 * starts[-1] * len(columns.features), "Use fewer rows or columns.")
    arrays = np.empty((starts[-1], len(columns.features)), np.float32)
    for at, name in enumerate(columns.features):
        arrays[:, at] = numbers(cells(name, "data.features"), locate, f"the feature {name!r}")
    return Examples(starts[-1], labels, locate, arrays=arrays, features=columns.features, groups=groups)


def row_ids(examples: Examples) -> list[str]:
    """The features that seem to number the rows: distinct whole numbers, which are consecutive or are named so."""
    return [
        name
        for name, values in zip(examples.features, examples.arrays.T if examples.features else (), strict=True)
        if len(values) >= _FEWEST_ROWS_FOR_AN_ID
        and not (values % 1).any()
        and len(np.unique(values)) == len(values)
        and (_ID_NAME.fullmatch(name) or np.ptp(values) == len(values) - 1)
    ]


def _plain(name: str) -> str:
    return name.strip().casefold()


def _named(table: Table, name: str, key: str) -> str:
    """Letter case counts only where two columns differ in nothing else."""
    found = [each for each in table.names if each == name]
    found = found or [each for each in table.names if _plain(each) == _plain(name)]
    if len(found) > 1:
        raise InputError(f"{table.path} has {len(found)} columns named {name!r}")
    if not found:
        raise InputError(f"{table.path} has no column {name!r}. Set {key} to one of: {_some(table.names)}")
    return found[0]


def _matching(table: Table, patterns: Sequence[str], key: str) -> tuple[str, ...]:
    names: list[str] = []
    for pattern in patterns:
        # Brackets are literal, since headers hold units such as `mass [kg]`.
        glob = _plain(pattern).replace("[", "[[]")
        is_pattern = pattern not in table.names and bool({"*", "?"} & set(pattern))
        found = [name for name in table.names if is_pattern and fnmatchcase(_plain(name), glob)]
        names += found or [_named(table, pattern, key)]
    return tuple(dict.fromkeys(names))


def _some(names: Sequence[str]) -> str:
    return ", ".join(f"{name:.60}" for name in (names if len(names) <= 12 else [*names[:6], "...", *names[-5:]]))
