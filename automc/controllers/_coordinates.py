"""Points as numbers: a choice's index, or a range's value. Options may be lists or dicts, which cannot be hashed."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from automc.core import Choice, InputError, Point, Range

Dimension = Choice | Range
Coordinates = tuple[Any, ...]


def encode(dimensions: Sequence[Dimension], point: Point) -> Coordinates:
    return tuple(_coordinate(dimension, point) for dimension in dimensions)


def decode(dimensions: Sequence[Dimension], coordinates: Sequence[Any]) -> Point:
    return {
        dimension.name: dimension.options[coordinate] if isinstance(dimension, Choice) else coordinate
        for dimension, coordinate in zip(dimensions, coordinates, strict=True)
    }


def _coordinate(dimension: Dimension, point: Point) -> float:
    if dimension.name not in point:
        raise InputError(f"{dimension.name!r} has no value")
    value = point[dimension.name]
    if isinstance(dimension, Choice):
        for index, option in enumerate(dimension.options):
            if _same(value, option):
                return index
        raise InputError(f"{dimension.name!r} is {value!r}, which is not one of {list(dimension.options)}")
    within = isinstance(value, Real) and dimension.low <= float(value) <= dimension.high
    if not within or (dimension.integer and value % 1):
        kind = "whole number" if dimension.integer else "number"
        raise InputError(f"{dimension.name!r} is {value!r}, not a {kind} from {dimension.low} to {dimension.high}")
    return int(value) if dimension.integer else float(value)


def _same(value: Any, option: Any) -> bool:
    """Equality as JSON has it: a tuple is a list, and True is not 1."""
    if isinstance(option, list | tuple):
        return isinstance(value, list | tuple) and len(value) == len(option) and all(map(_same, value, option))
    if isinstance(option, Mapping):
        keys = isinstance(value, Mapping) and value.keys() == option.keys()
        return keys and all(_same(value[key], option[key]) for key in option)
    return isinstance(value, bool) == isinstance(option, bool) and value == option


def to_position(dimension: Dimension, coordinate: float) -> float:
    """Where a coordinate lies in [0, 1]. Each option, or whole number, owns a cell and lies in its middle."""
    low, high, log = _ends(dimension)
    return 0.5 if low == high else ((math.log(coordinate) if log else coordinate) - low) / (high - low)


def from_position(dimension: Dimension, position: float) -> float:
    low, high, log = _ends(dimension)
    value = low + min(max(float(position), 0), 1) * (high - low)
    value = math.exp(value) if log else value
    if isinstance(dimension, Choice):
        return min(max(round(value), 0), len(dimension.options) - 1)
    value = min(max(value, dimension.low), dimension.high)
    return round(value) if dimension.integer else float(value)


def step(dimension: Dimension) -> float:
    """The distance between the positions of neighbouring options, or a like distance in a range."""
    if isinstance(dimension, Choice):
        return 1 / len(dimension.options)
    return max(0.25, 1 / (dimension.high - dimension.low + 1)) if dimension.integer else 0.25


def _ends(dimension: Dimension) -> tuple[float, float, bool]:
    if isinstance(dimension, Choice):
        return -0.5, len(dimension.options) - 0.5, False
    margin = 0.5 if dimension.integer else 0
    low, high = dimension.low - margin, dimension.high + margin
    return (math.log(low), math.log(high), True) if dimension.log else (low, high, False)
