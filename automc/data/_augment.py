"""Augmentations. Each takes a batch of images, laid out as N, H, W, C, and their targets, and may overwrite both.

torchvision's own draw once for a whole batch, and from the global generator.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Generator, Tensor

from automc.core import InputError, first_line

ALL = slice(None)


@dataclass(frozen=True)
class Draws:
    """Random numbers for some `places` in a batch of `count`: those that they would get in the whole batch."""

    generator: Generator
    count: int
    places: Tensor | slice

    def integers(self, high: int) -> np.ndarray:
        return torch.randint(high, (self.count,), generator=self.generator)[self.places].numpy()

    def seed(self) -> int:
        """One for all the places, and another for those that begin elsewhere."""
        return int(torch.randint(2**62, (), generator=self.generator) + torch.arange(self.count)[self.places][0])


class Batching:
    """How targets take part in training batches. By default any order will do, and no target moves with its image."""

    def shuffled(self, labels: Any, rows: Tensor, generator: Generator) -> Tensor:
        """The order of one pass over a split, given its `rows` in a random order."""
        return rows

    def shifted(self, labels: Any, right: np.ndarray, down: np.ndarray, height: int, width: int) -> Any:
        """A batch's targets, once each of its images has moved by so many pixels."""
        return labels

    def mirrored(self, labels: Any, rows: np.ndarray) -> Any:
        """A batch's targets, once the images in `rows` have been flipped left to right."""
        return labels


def translate(images: np.ndarray, right: np.ndarray, down: np.ndarray, fill: int) -> np.ndarray:
    """Moves each image by its own number of pixels, and fills what that uncovers."""
    count, height, width, channels = images.shape
    top, left = np.abs(down).max(), np.abs(right).max()
    padded = np.full((count, height + 2 * top, width + 2 * left, channels), fill, images.dtype)
    padded[:, top : top + height, left : left + width] = images
    return sliding_window_view(padded, (1, height, width, channels))[np.arange(count), top - down, left - right, 0, 0]


def _crop(images: np.ndarray, labels: Any, batching: Batching, draws: Draws) -> tuple[np.ndarray, Any]:
    _, height, width, _ = images.shape
    down, right = (margin - draws.integers(2 * margin + 1) for margin in (height // 8, width // 8))
    return translate(images, right, down, 0), batching.shifted(labels, right, down, height, width)


def _flip(images: np.ndarray, labels: Any, batching: Batching, draws: Draws) -> tuple[np.ndarray, Any]:
    chosen = np.flatnonzero(draws.integers(2))
    images[chosen] = images[chosen].take(np.arange(images.shape[2])[::-1], axis=2)
    return images, batching.mirrored(labels, chosen)


AUGMENTATIONS = {"crop": _crop, "flip": _flip}


@dataclass(frozen=True)
class Transform:
    """A user's augmentation of one image. It sees RGB whatever the model takes, and no targets."""

    function: Callable[[Tensor], Tensor]
    name: str
    bgr: bool

    def __call__(self, images: np.ndarray, labels: Any, _: Batching, draws: Draws) -> tuple[np.ndarray, Any]:
        with seeded(draws.seed()):
            for pixels in images[..., ::-1] if self.bgr else images:
                planes = pixels.transpose(2, 0, 1)
                planes[:] = self._applied(torch.from_numpy(planes.copy())).numpy(force=True)
        return images, labels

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


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators that a user's transforms draw from, and put them back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
