"""Ranges and choices: finding them in a document, and writing them back."""

import math
from collections.abc import Iterator
from typing import Any, Self

from pydantic import Field, model_validator

from automc.config._document import Document, lookup
from automc.config._fields import Number, Section
from automc.config._problems import validated
from automc.core import Choice, InputError, Range

# The type of each key's range, or None where only choices make sense. Anything under model.args may be searched too.
SEARCHABLE: dict[str, type | None] = {
    "data.image.size": int,
    "methods.prune": None,
    "methods.quantize": None,
    "methods.granularity": None,
    "methods.sparsity": None,
    "methods.distill": None,
    "methods.temperature": float,
    "methods.feature_weight": float,
    "methods.label_weight": float,
    "train.batch_size": int,
    "train.optimizer": None,
    "train.lr": float,
    "train.weight_decay": float,
}


class WrittenChoices(Section):
    """Searched among these values."""

    choices: tuple[Any, ...] = Field(min_length=1)


class WrittenRange(Section):
    """Searched between these ends, both included."""

    low: Number
    high: Number
    log: bool = False

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low ({self.low:g}) must be below high ({self.high:g})")
        if self.log and self.low <= 0:
            raise ValueError("a log range needs low above 0")
        return self


def find_dimensions(document: Document) -> Iterator[Choice | Range]:
    yield from _in_arguments("model.args", lookup(document, "model.args"))
    for key, kind in SEARCHABLE.items():
        written = lookup(document, key)
        if isinstance(written, dict):
            dimension = _dimension(key, written, may_be_integer=kind is int)
            if kind is None and isinstance(dimension, Range):
                raise InputError(f"{key}: takes {{choices: [...]}}, not a range")
            yield dimension


def _in_arguments(prefix: str, arguments: object) -> Iterator[Choice | Range]:
    for name, value in arguments.items() if isinstance(arguments, dict) else ():
        key = f"{prefix}.{name}"
        if isinstance(value, dict) and ("choices" in value or {"low", "high"} <= value.keys()):
            found = [_dimension(key, value, may_be_integer=True)]
        else:
            found = list(_in_arguments(key, value))
        if found and not (isinstance(name, str) and "." not in name):
            raise InputError(f"{key}: only an argument whose name is text with no dot can be searched")
        yield from found


def _dimension(key: str, written: Document, may_be_integer: bool) -> Choice | Range:
    if not written.keys() & {"low", "high", "log"} or "choices" in written:
        if "choices" not in written:
            raise InputError(f"{key}: expected a value, {{low: ..., high: ...}} or {{choices: [...]}}, got {written}")
        options = validated(WrittenChoices, written, f"{key}.").choices
        return Choice(key, tuple(option for index, option in enumerate(options) if option not in options[:index]))
    ends = validated(WrittenRange, written, f"{key}.")
    if may_be_integer and isinstance(written["low"], int) and isinstance(written["high"], int):
        return Range(key, written["low"], written["high"], ends.log, integer=True)
    return Range(key, ends.low, ends.high, ends.log)


def default_of(dimension: Choice | Range) -> Any:
    if isinstance(dimension, Choice):
        return dimension.options[0]
    low, high = dimension.low, dimension.high
    middle = math.sqrt(low) * math.sqrt(high) if dimension.log else low / 2 + high / 2
    return round(middle) if dimension.integer else middle


def extremes_of(dimension: Choice | Range) -> tuple[Any, ...]:
    """The values that must be valid for every value to be."""
    return dimension.options if isinstance(dimension, Choice) else (dimension.low, dimension.high)


def as_written(dimension: Choice | Range) -> Document:
    if isinstance(dimension, Choice):
        return {"choices": dimension.options}
    return {"low": dimension.low, "high": dimension.high, "log": dimension.log}
