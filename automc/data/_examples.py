"""The values that every reader returns."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

Picture = bytes | Path | Image.Image | None
"""An image as a reader finds it. None is an empty cell."""


class Category(NamedTuple):
    """A class of objects, as an annotation file declares it. Pascal VOC has no ids."""

    id: int | None
    name: str


class Box(NamedTuple):
    """One annotated object."""

    corners: tuple[float, ...]
    """x1, y1, x2, y2: in pixels, unless the annotation is `normalized`."""
    category: Category | int
    """From Python, the model's own label."""
    flag: int


@dataclass(frozen=True)
class Annotation:
    """The boxes of one image."""

    where: str
    boxes: list[Box]
    size: tuple[int, int] | None = None
    """The width and height that the annotation declares."""
    normalized: bool = False
    """Whether the corners are fractions of the image."""


@dataclass(frozen=True)
class Examples:
    """One split as a reader returns it. Labels come at once and pictures on demand, so a bad label is found early."""

    count: int
    labels: dict[str, list[Any]]
    """By column: one for classes, and none for data without labels. Only a table's have a name."""
    locate: Callable[[int], str]
    """Says where a row came from, for an error message."""
    pictures: Callable[[], Iterator[Picture]] | None = None
    arrays: Any = None
    """In place of pictures: a nest of numpy arrays that the model takes as they are."""
    rows: Callable[[], Iterator[np.ndarray]] | None = None
    """In place of pictures: a table's features, a chunk at a time."""
    features: tuple[str, ...] = ()
    """The columns of `rows`."""
    texts: tuple[list[str], ...] = ()
    """In place of pictures or arrays: a column of texts, or two for pairs."""
    groups: list[Any] | None = None
    """Rows of one group stay on one side of the default split."""
    annotations: list[Annotation] | None = None
    """In place of labels: each image's boxes."""
    categories: tuple[Category, ...] = ()
    """Those that the annotation files declare, in order."""
    targets: Any = None
    """In place of labels: the targets as the data gives them, in a nest of arrays."""
    shapes: frozenset[tuple[tuple[int, ...], ...]] = frozenset()
    """For each kind of batch from Python, its inputs' shapes without the batch axis."""
    source: Any = None
    """The user's DataLoader or Dataset, where their task iterates over it."""

    @property
    def labelled(self) -> bool:
        return bool(self.labels) or self.annotations is not None or self.targets is not None
