"""The kinds of hyperparameter, by the step of a trial that they change."""

from collections.abc import Iterable, Mapping
from typing import Any

from automc.config import default_of
from automc.core import Choice, Point, Range

_SHAPING = ("model.args.", "data.image.size")
_APPLYING = ("methods.prune", "methods.quantize", "methods.granularity", "methods.sparsity")


def shaping(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The hyperparameters that change the model or its input."""
    return {key: value for key, value in overrides.items() if key.startswith(_SHAPING)}


def acts_before_training(dimension: Choice | Range) -> bool:
    return dimension.name in _APPLYING or dimension.name.startswith(_SHAPING)


def defaults(dimensions: Iterable[Choice | Range]) -> Point:
    return {dimension.name: default_of(dimension) for dimension in dimensions}


def allows(dimension: Choice | Range, overrides: Point) -> bool:
    """Whether the overrides give the dimension one of its values."""
    value = overrides.get(dimension.name)
    if isinstance(dimension, Choice):
        return dimension.name in overrides and value in dimension.options
    return isinstance(value, int | float) and dimension.low <= value <= dimension.high
