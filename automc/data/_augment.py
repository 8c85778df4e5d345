"""Each augmentation takes a batch laid out as N, H, W, C, and its boxes if it has any. It may overwrite both.

torchvision's own draw once for a whole batch, and from the global generator.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from automc.core import InputError, first_line
from automc.data._boxes import mirror, shift
from automc.data._seeding import seeded


def _crop(images: np.ndarray, generator: torch.Generator, boxes: np.ndarray | None) -> np.ndarray:
    count, height, width, channels = images.shape
    top, left = height // 8, width // 8
    padded = np.zeros((count, height + 2 * top, width + 2 * left, channels), images.dtype)
    padded[:, top : top + height, left : left + width] = images
    y, x = (torch.randint(2 * margin + 1, (count,), generator=generator).numpy() for margin in (top, left))
    if boxes is not None:
        boxes[:] = shift(boxes, (left - x) / width, (top - y) / height)
    return sliding_window_view(padded, (1, height, width, channels))[np.arange(count), y, x, 0, 0]


def _flip(images: np.ndarray, generator: torch.Generator, boxes: np.ndarray | None) -> np.ndarray:
    chosen = np.flatnonzero(torch.randint(2, (len(images),), generator=generator).numpy())
    images[chosen] = images[chosen].take(np.arange(images.shape[2])[::-1], axis=2)
    if boxes is not None:
        boxes[chosen] = mirror(boxes[chosen])
    return images


AUGMENTATIONS = {"crop": _crop, "flip": _flip}


@dataclass(frozen=True)
class Transform:
    """The user's own, of one image. It sees RGB whatever the model takes, and no boxes."""

    function: Callable[[Tensor], Tensor]
    name: str
    bgr: bool

    def __call__(self, images: np.ndarray, generator: torch.Generator, boxes: np.ndarray | None) -> np.ndarray:
        with seeded(int(torch.randint(2**62, (), generator=generator))):
            for pixels in images[..., ::-1] if self.bgr else images:
                planes = pixels.transpose(2, 0, 1)
                planes[:] = self._applied(torch.from_numpy(planes.copy())).numpy(force=True)
        return images

    def _applied(self, image: Tensor) -> Tensor:
        given = _kind(image)
        try:
            result = self.function(image)
        except Exception as error:
            cause = first_line(error)
            raise InputError(f"data.augment: {self.name} failed on {given}: {cause}") from error
        if _kind(result) != given:
            raise InputError(f"data.augment: {self.name} must return what it is given, {given}, not {_kind(result)}")
        return result


def _kind(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
