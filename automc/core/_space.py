"""A search space and its dimensions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from automc.core._trial import Point

SPACE_VERSION = 3
"""Raised when a choice's options change, so that a resumed run keeps its own.

Version 2 added widths for MLPs. From version 3, a sentence encoder's attention blocks are not removed.
"""


@dataclass(frozen=True)
class Choice:
    """A dimension with a few options: a width, a bit-width, or a hyperparameter's `choices`."""

    name: str
    options: tuple[Any, ...]
    ordered: bool = False
    """True for compression, whose options run from the most compressed to the least."""
    features: tuple[float, ...] = ()
    """Describes the layer to a learning controller. Each is in [0, 1]; all ordered choices have equally many."""


@dataclass(frozen=True)
class Range:
    """A numeric hyperparameter. Both ends are included."""

    name: str
    low: float
    high: float
    log: bool = False
    integer: bool = False


@dataclass(frozen=True)
class Space:
    """What a controller chooses from."""

    dimensions: tuple[Choice | Range, ...]
    """Compression choices in the order of the model's layers, then hyperparameters."""
    start: Point
    """The point that is predicted to be best."""
    load: Callable[[Point], float]
    """A point's predicted cost, as a share of the budget: above 1 is too costly. Always 0 where there is no budget."""
