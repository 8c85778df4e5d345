from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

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
    features: tuple[str, ...] = ()
    """The columns of `arrays`, where they come from a table."""
    texts: tuple[list[str], ...] = ()
    """In place of pictures or arrays: a column of texts, or two for pairs."""
    groups: list[Any] | None = None
    """Rows of one group stay on one side of the default split."""
