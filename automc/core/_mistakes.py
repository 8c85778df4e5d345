"""Where a classifier's answers on the validation set differ from the baseline's."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ClassChange:
    """How many examples of one class the baseline and a compressed model get right."""

    name: str
    examples: int
    baseline: int
    best: int


@dataclass(frozen=True)
class Mistake:
    """An example that the baseline gets right and a compressed model gets wrong."""

    row: int
    """Its place in the validation set, from 0."""
    label: str
    predicted: str


@dataclass(frozen=True)
class Mistakes:
    """The examples that a model newly gets wrong, counted, by class, and the first few."""

    examples: int
    newly_wrong: int
    newly_right: int
    classes: tuple[ClassChange, ...]
    """Those that lose the largest share of their examples."""
    first: tuple[Mistake, ...]
