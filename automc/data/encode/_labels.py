"""Encodes columns of labels, as classes or as values."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from automc.core import InputError
from automc.data._examples import Examples
from automc.data.readers._cells import class_label, is_class, numbers, spelt_number

Classes = tuple[int | str, ...]
EncodedLabels = tuple[dict[str, Any], Classes]
"""Each split's targets, and the names of the model's outputs, if they have any."""


def label_names(examples: Examples) -> list[str]:
    """A split's one column of labels, as text."""
    return _texts(_one_column(examples), examples)


def look_like_classes(splits: Mapping[str, Examples], classes: Sequence[int | str] | None) -> bool:
    if any(len(examples.labels) > 1 for examples in splits.values()):
        return False
    columns = [column for examples in splits.values() for column in examples.labels.items()]
    return bool(classes) or all(not name or all(map(is_class, cells)) for name, cells in columns)


def encode_values(splits: Mapping[str, Examples], classes: Sequence[int | str] | None, binary: bool) -> EncodedLabels:
    """A row of float32 for each example. If `binary`, they must be 0 or 1."""
    targets = {}
    for name, examples in splits.items():
        columns = dict(examples.labels)
        if "" in columns and isinstance(columns[""][0], list):
            columns = _spread(columns[""], examples)
        if classes and "" not in examples.labels:
            if set(classes) != columns.keys():
                raise InputError(f"data.classes must list the label columns, in the outputs' order: {some(columns)}")
            columns = {str(column): columns[str(column)] for column in classes}
        values = [numbers(cells, examples.locate, f"the label {column!r}") for column, cells in columns.items()]
        targets[name] = np.column_stack(values)
        if binary and len(wrong := np.argwhere(~np.isin(targets[name], (0, 1)))):
            row, at = wrong[0].tolist()
            found = f"{list(columns)[at]!r} is {targets[name][row, at]:g}"
            raise InputError(f"{examples.locate(row)}: the label {found}, but multilabel takes only 0 and 1")
    return targets, tuple(classes or filter(None, examples.labels))


def _spread(rows: list[Any], examples: Examples) -> dict[str, list[Any]]:
    """A vector for each example, as a column for each of its places."""
    for row, values in enumerate(rows):
        if not isinstance(values, list) or len(values) != len(rows[0]):
            raise InputError(f"{examples.locate(row)}: the target must have {len(rows[0])} values, as the first has")
    return {str(at): list(cells) for at, cells in enumerate(zip(*rows, strict=True))}


def encode_classes(
    splits: Mapping[str, Examples], classes: Sequence[int | str] | None, model_classes: Sequence[str] = ()
) -> EncodedLabels:
    """The index of its class's output for each example. `model_classes` are the model's own names for its outputs."""
    labels = {name: _one_column(examples) for name, examples in splits.items()}
    texts = {name: _texts(labels[name], examples) for name, examples in splits.items()}
    distinct = set().union(*texts.values())
    first = next(iter(splits))
    if classes:
        complaint = f"is not in data.classes ({some(classes)})"
    elif all(isinstance(label, str) for label in labels[first]):
        classes = _in_the_models_order(distinct, model_classes) or _sorted_classes(texts[first], splits[first])
        where = "training" if first == "train" else first
        complaint = f"is not in the {where} data ({some(classes)}). If it is a class, list them all in data.classes"
    else:
        complaint = "is not an output index (0, 1, 2, ...). List the labels in output order in data.classes"

    if classes:
        places = _places(classes)
        outputs = {text: places.get(_composed(text), -1) for text in distinct}
    else:
        # Eighteen digits always fit in an int64.
        outputs = {text: int(text) if text.isdecimal() and len(text) <= 18 else -1 for text in distinct}

    targets = {}
    for name, examples in splits.items():
        targets[name] = np.array([outputs[text] for text in texts[name]], np.int64)
        if targets[name].min() < 0:
            row = int(targets[name].argmin())
            raise InputError(f"{examples.locate(row)}: the label {labels[name][row]!r:.60} {complaint}")
    return targets, tuple(classes or ())


def are_numbers_out_of_order(classes: Sequence[int | str]) -> bool:
    """Whether every class spells a number, and they do not ascend, as when `10` is sorted before `2`."""
    values = [value for label in classes if (value := spelt_number(str(label))) is not None]
    return len(values) == len(classes) and values != sorted(values)


def _composed(text: str) -> str:
    """macOS spells an accented name with other code points than Linux and Windows do."""
    return normalize("NFC", text)


def _sorted_classes(texts: Iterable[str], examples: Examples) -> list[str]:
    """Sorted as they are spelt, like torchvision's `ImageFolder`."""
    spellings: dict[str, str] = {}
    for text in sorted(set(texts)):
        spellings.setdefault(_composed(text), text)
    classes = list(spellings.values())
    refuse_respellings(classes)
    if "" not in examples.labels and are_numbers_out_of_order(classes):
        raise InputError(
            f"The labels ({some(classes)}) are no output indices. List them in output order in data.classes"
        )
    return classes


def _in_the_models_order(texts: set[str], model_classes: Sequence[str]) -> list[str]:
    """The model's classes, spelt as in the data. It is empty unless they include all of the data's, in any case."""
    ours = {_composed(text).casefold(): text for text in sorted(texts)}
    theirs = {_composed(name).casefold(): name for name in model_classes}
    if ours.keys() <= theirs.keys() and len(theirs) == len(model_classes):
        return [ours.get(key, name) for key, name in theirs.items()]
    return []


def _places(classes: Sequence[int | str]) -> dict[str, int]:
    """Each class's output, by its text. A whole number is also found by its plain spelling."""
    places: dict[str, int] = {}
    for index, label in enumerate(classes):
        if places.setdefault(_composed(str(label)), index) != index:
            raise InputError(f"data.classes lists {label!r} twice")
    return {str(class_label(label)): index for index, label in enumerate(classes)} | places


def _one_column(examples: Examples) -> list[Any]:
    (column, cells), *others = examples.labels.items()
    if others:
        raise InputError(f"data.label matches {len(others) + 1} columns. Name one, or set `task: multilabel`")
    # A folder's name is text even where it is a number, as in torchvision.
    return list(map(class_label, cells)) if column else cells


def refuse_respellings(classes: Iterable[int | str]) -> None:
    seen: dict[str, int | str] = {}
    for label in classes:
        plain = normalize("NFKC", str(label)).strip().rstrip(".\0").casefold()
        if (other := seen.setdefault(plain, label)) != label:
            raise InputError(f"The labels {other!r} and {label!r} look alike. If both are classes, set data.classes")


def _texts(labels: list[Any], examples: Examples) -> list[str]:
    """The labels as text, so that 7, 7.0 and "7" are the same."""
    texts = []
    for row, label in enumerate(labels):
        if isinstance(label, int) or (isinstance(label, float) and label.is_integer()):
            texts.append(str(int(label)))
        elif isinstance(label, str) and label.strip():
            texts.append(label)
        elif label is None or isinstance(label, str):
            raise InputError(f"{examples.locate(row)}: the label is missing")
        else:
            raise InputError(f"{examples.locate(row)}: a label must be one whole number or text, not {label!r:.60}")
    return texts


def some(labels: Iterable[int | str]) -> str:
    shown = [repr(label) for label in labels]
    return ", ".join(shown if len(shown) <= 10 else [*shown[:10], "..."])
