from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from automc.data._boxes import Annotation, Category

Picture = bytes | Path | Image.Image | None
"""An image as a reader finds it. None is an empty cell."""


@dataclass(frozen=True)
class Examples:
    """What a reader returns. Labels come at once and pictures on demand, so that a bad label is reported quickly."""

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
    """In place of labels: a nest of arrays, for a user's task."""
    shapes: frozenset[tuple[tuple[int, ...], ...]] = frozenset()
    """For each kind of batch from Python, its inputs' shapes without the batch axis."""
    source: Any = None
    """The user's DataLoader or Dataset, where their task iterates over it."""

    @property
    def labelled(self) -> bool:
        return bool(self.labels) or self.annotations is not None or self.targets is not None
