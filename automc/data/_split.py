from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from automc.core import InputError
from automc.data._augment import AUGMENTATIONS

_CHUNK_BYTES = 16_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Examples in memory, ready to be batched.

    They are numpy arrays that are only ever read, so that Ray shares them between workers without a copy.
    """

    arrays: Any
    """The inputs: a nest of arrays with a row for each example. Those with four axes are N, H, W, C."""
    labels: np.ndarray
    """Each example's output index, or its row of values. That row is empty in data without labels."""
    augmentations: tuple[str, ...] = ()
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and std of each channel, where the inputs are 8-bit pixels."""
    size: int | None = None
    channels_last: bool = True
    """The faster layout for convolutions. A model that calls `view` on its activations cannot take it."""

    def __post_init__(self) -> None:
        if (self.augmentations or self.size) and not (isinstance(self.arrays, np.ndarray) and self.arrays.ndim == 4):
            key = "data.augment" if self.augmentations else "data.image.size"
            raise InputError(f"{key} needs each input to be one image: a tensor of channels × height × width")

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def targets(self) -> Tensor:
        return torch.tensor(self.labels)

    @property
    def labelled(self) -> bool:
        return self.labels.size > 0

    def batch(self, rows: Tensor, augment: torch.Generator | None = None) -> tuple[Any, Tensor]:
        """The preprocessed inputs and the targets of some rows. Given a generator, each is augmented from it."""
        index = rows.numpy()
        inputs = tree_map(lambda array: self._preprocess(array.take(index, axis=0), augment), self.arrays)
        return inputs, torch.from_numpy(self.labels[index])

    def blended(self, rows: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """Each image with up to half of an augmented other mixed in (Zhang et al., mixup, 2018), and its own target.

        A crop's empty borders occur in no real image, and a small model has no room to learn them. So only the
        fainter image is cropped.
        """
        uncropped = replace(self, augmentations=tuple(name for name in self.augmentations if name != "crop"))
        images, targets = uncropped.batch(rows, generator)
        shares = torch.rand(len(rows), 1, 1, 1, generator=generator) / 2
        if images.is_floating_point():
            images.lerp_(self.batch(rows.roll(1), generator)[0], shares.to(images.dtype))
        return images, targets

    def sample(self, count: int) -> tuple[Any, Tensor]:
        """Always the same batch, with repeats if there are too few examples."""
        rows = spread_rows(self, count)
        return self.batch(rows[torch.arange(count) % len(rows)])

    def trimmed(self, inputs: Any) -> Any:
        """A part of a batch, without what only the rest of it needed."""
        return inputs

    def cheapest_order(self, rows: Tensor) -> Tensor:
        """The places in `rows`, in the order that makes the least work when neighbours share a batch."""
        return torch.arange(len(rows))

    def answered_by(self, predict: Callable[[Any], list[Tensor]], rows: Tensor | None = None) -> list[Tensor]:
        """A model's outputs for some rows, or for all."""
        rows = torch.arange(len(self)) if rows is None else rows
        order = self.cheapest_order(rows)
        parts = [predict(self.batch(some)[0]) for some in rows[order].split(self._chunk_size())]
        return [torch.cat(output)[order.argsort()] for output in zip(*parts, strict=True)]

    def resized(self, size: int) -> "Split":
        """The same examples, with each batch resized to a square."""
        return replace(self, size=size)

    def subset(self, rows: np.ndarray) -> "Split":
        return replace(self, arrays=tree_map(lambda array: array[rows], self.arrays), labels=self.labels[rows])

    def _chunk_size(self) -> int:
        return max(16, _CHUNK_BYTES // sum(tensor.nbytes for tensor in tree_leaves(self.batch(torch.arange(1))[0])))

    def _preprocess(self, array: np.ndarray, generator: torch.Generator | None) -> Tensor:
        if array.ndim != 4:
            return torch.from_numpy(array)
        if generator is not None:
            for name in self.augmentations:
                array = AUGMENTATIONS[name](array, generator)
        images = torch.from_numpy(array)
        if self.normalization is not None:
            # Whole lines of pixels vectorize; an innermost axis of three channels does not.
            mean, std = (np.tile(values, array.shape[2]) for values in self.normalization)
            images = images.float()
            images.flatten(2).mul_(torch.tensor(1 / 255 / std).float()).sub_(torch.tensor(mean / std).float())
        images = images.permute(0, 3, 1, 2)
        if self.size is not None and images.shape[2:] != (self.size, self.size):
            images = functional.interpolate(images, (self.size, self.size), mode="bilinear", antialias=True)
        if self.channels_last:
            return images.contiguous(memory_format=torch.channels_last)
        # Grey images count as contiguous in both layouts, and only a copy resets the strides that convolutions go by.
        return images.clone(memory_format=torch.contiguous_format)


def spread_rows(split: Split, count: int) -> Tensor:
    """Always the same rows, from all over the split: data is often sorted by label."""
    return torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:count]
