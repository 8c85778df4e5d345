"""A split's boxes are float32 N × M × 6: x1, y1, x2, y2 as fractions of the model's input, the label, and a flag.

Each image's boxes come first. The rows after them are padding, whose label is -1.
"""

from typing import Any

import numpy as np

from automc.core import InputError

PLAIN, CROWD, DIFFICULT = range(3)
PADDING = np.array([0, 0, 0, 0, -1, PLAIN], np.float32)


def checked_corners(values: Any, where: str, as_sides: bool = False) -> tuple[float, ...]:
    """A box's validated corners, from x1, y1, x2, y2, or from x, y, width, height."""
    try:
        x1, y1, x2, y2 = map(float, () if isinstance(values, str) else values)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{where}: a box must be four numbers, not {values!r:.80}") from None
    if as_sides:
        x2, y2 = x1 + x2, y1 + y2
    if not all(abs(value) < 1e9 for value in (x1, y1, x2, y2)):
        raise InputError(f"{where}: the box {values!r:.80} is not finite")
    if x2 < x1 or y2 < y1:
        raise InputError(f"{where}: the box {values!r:.80} has a negative width or height")
    return x1, y1, x2, y2


def mirror(boxes: np.ndarray) -> np.ndarray:
    moved = boxes.copy()
    moved[..., [0, 2]] = 1 - boxes[..., [2, 0]]
    return np.where(boxes[..., 4:5] < 0, PADDING, moved)


def shift(boxes: np.ndarray, right: np.ndarray, down: np.ndarray) -> np.ndarray:
    """Move each image's boxes, cut them to the frame, and drop those that have left it."""
    moved = boxes.copy()
    moved[..., :4] += np.stack([right, down, right, down], 1)[:, None]
    gone = (boxes[..., 4] < 0) | (moved[..., 2:4] <= 0).any(-1) | (moved[..., :2] >= 1).any(-1)
    moved[..., :4] = moved[..., :4].clip(0, 1)
    moved[gone] = PADDING
    return np.take_along_axis(moved, gone.argsort(axis=1, kind="stable")[..., None], 1)
