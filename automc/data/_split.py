"""A split of the data, and the batches that are drawn from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten
from torch.utils.data import DataLoader, IterableDataset

from automc.config import ImageSize, height_and_width
from automc.core import InputError
from automc.data._augment import ALL, AUGMENTATIONS, Batching, Draws, Transform
from automc.data._nests import as_tensors, has_targets, take

_CHUNK_BYTES = 16_000_000


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """The training, validation or test examples, ready to be batched.

    They are numpy arrays that are only ever read, so that Ray shares them between workers without a copy. Inputs
    that exceed `data.memory` are a `DiskArray`.
    """

    arrays: Any
    """The inputs: a nest of arrays with a row for each example. Those with four axes are N, H, W, C."""
    labels: Any
    """The targets, as the task's `TargetFormat` encodes them. Without labels, each example has an empty row."""
    augmentations: tuple[str | Transform, ...] = ()
    normalization: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """The mean and std of each channel, where the inputs are 8-bit pixels."""
    size: ImageSize | None = None
    """The size that each batch of images is resized to."""
    channels_last: bool = True
    """The faster layout for convolutions. A model that calls `view` on its activations cannot take it."""
    batching: Batching = field(default_factory=Batching)
    source: Any = None
    """The user's DataLoader or Dataset, where their task iterates over it."""
    mixes_columns: bool = False
    """Whether `mixup` takes the inputs for a table's rows."""

    def __post_init__(self) -> None:
        if (self.augmentations or self.size) and getattr(self.arrays, "ndim", None) != 4:
            key = "data.augment" if self.augmentations else "data.image.size"
            raise InputError(f"{key} needs each input to be one image: a tensor of channels × height × width")

    def __len__(self) -> int:
        return len(tree_leaves(self.labels)[0])

    @property
    def targets(self) -> Any:
        return as_tensors(self.labels)

    @property
    def labelled(self) -> bool:
        return has_targets(self.labels)

    @property
    def can_mix(self) -> bool:
        """Whether `mixup` may make new examples for a teacher to answer."""
        return bool(self.augmentations) or self.mixes_columns

    @cached_property
    def lengths(self) -> Tensor:
        """The tokens in each example. One that is no text counts as one."""
        return torch.ones(len(self), dtype=torch.int64)

    def token_mask(self, inputs: Any) -> Tensor | None:
        """For a batch that may be padded, 1 at its tokens and 0 at the padding."""
        return inputs.get("attention_mask") if isinstance(inputs, Mapping) else None

    def batch(
        self, rows: Tensor, augment: torch.Generator | None = None, places: Tensor | slice = ALL
    ) -> tuple[Any, Any]:
        """The preprocessed inputs and the targets of some rows. Given a generator, each is augmented from it.

        Only these `places` of the batch are made.
        """
        count, rows = len(rows), rows[places]
        arrays, labels = tree_map(lambda array: array.take(rows.numpy(), axis=0), self.arrays), take(self.labels, rows)
        if augment is not None:
            batching = self.batching if self.labelled else Batching()
            for step in self.augmentations:
                apply = AUGMENTATIONS[step] if isinstance(step, str) else step
                arrays, labels = apply(arrays, labels, batching, Draws(augment, count, places))
        return tree_map(self._preprocess, arrays), as_tensors(labels)

    def mixup(self, rows: Tensor, generator: torch.Generator, places: Tensor | slice = ALL) -> tuple[Any, Any]:
        """Applies mixup (Zhang et al., 2018) with a weight of at most 0.5. Each image keeps its own target.

        A crop's empty borders occur in no real image, and a small model has no room to learn them. So only the
        fainter image is cropped.
        """
        if self.mixes_columns:
            return self._mixed_rows(rows, generator, places)
        uncropped = replace(self, augmentations=tuple(name for name in self.augmentations if name != "crop"))
        images, targets = uncropped.batch(rows, generator, places)
        shares = torch.rand(len(rows), 1, 1, 1, generator=generator)[places] / 2
        if images.is_floating_point():
            images.lerp_(self.batch(rows.roll(1), generator, places)[0], shares.to(images.dtype))
        return images, targets

    def sample(self, count: int) -> tuple[Any, Any]:
        """A fixed batch of `count` examples, with repeats if there are too few."""
        rows = spread_rows(self, count)
        return self.batch(rows[torch.arange(count) % len(rows)])

    def timed(self, count: int, shapes: Mapping[int, Sequence[int]]) -> Any:
        """A sample's inputs, with some cut or tiled to a shape. `shapes` is by leaf, and omits the batch axis."""
        leaves, structure = tree_flatten(self.sample(count)[0])
        for at, shape in shapes.items():
            for axis, length in enumerate(shape, 1):
                leaves[at] = leaves[at].index_select(axis, torch.arange(length) % leaves[at].shape[axis])
            leaves[at] = self._laid_out(leaves[at]) if leaves[at].ndim == 4 else leaves[at]
        return tree_unflatten(leaves, structure)

    def shuffled(self, generator: torch.Generator) -> Tensor:
        """The order of one pass over the rows."""
        rows = torch.randperm(len(self), generator=generator)
        return self.batching.shuffled(self.labels, rows, generator) if self.labelled else rows

    def loader(self, batch_size: int, shuffle: bool) -> DataLoader:
        """A DataLoader for a user's own loop. Where automc makes the batches, shuffled ones are also augmented."""
        if isinstance(self.source, DataLoader):
            return self.source
        if self.source is not None:
            return DataLoader(self.source, batch_size, shuffle and not isinstance(self.source, IterableDataset))
        rows: Any = range(len(self))
        return DataLoader(rows, batch_size, shuffle, collate_fn=partial(self._collate, shuffle))

    def trimmed(self, inputs: Any) -> Any:
        """Some rows of a batch, without the padding that only the other rows needed."""
        return inputs

    def cheapest_order(self, rows: Tensor) -> Tensor:
        """The places in `rows`, in the order that makes the least work when neighbours share a batch."""
        return torch.arange(len(rows))

    def chunks(self, rows: Tensor | None = None) -> Iterator[tuple[Tensor, Any, Any]]:
        """Some rows or all, in batches for inference: the places among `rows`, the inputs and the targets of each."""
        rows = torch.arange(len(self)) if rows is None else rows
        for places in self.cheapest_order(rows).split(self._chunk_size()):
            yield places, *self.batch(rows[places])

    def collect(self, compute: Callable[[Any, Any], list[Tensor]], rows: Tensor | None = None) -> list[Tensor]:
        """Calls `compute(inputs, targets)` on each chunk, and joins the results in the order of the rows."""
        places, parts = [], []
        for some, inputs, targets in self.chunks(rows):
            places.append(some)
            parts.append(compute(inputs, targets))
        order = torch.cat(places).argsort()
        return [torch.cat(output)[order] for output in zip(*parts, strict=True)]

    def answered_by(self, predict: Callable[[Any], list[Tensor]], rows: Tensor | None = None) -> list[Tensor]:
        """A model's outputs for some rows, or for all."""
        return self.collect(lambda inputs, _: predict(inputs), rows)

    def resized(self, size: ImageSize) -> "Split":
        """A copy of the split that resizes each batch of images."""
        return replace(self, size=size)

    def subset(self, rows: np.ndarray) -> "Split":
        arrays, labels = tree_map(lambda array: array[rows], (self.arrays, self.labels))
        return replace(self, arrays=arrays, labels=labels, source=None)

    def _mixed_rows(self, rows: Tensor, generator: torch.Generator, places: Tensor | slice) -> tuple[Any, Any]:
        """Each row takes up to half of its columns from another, so every value is one that occurs in its column.

        After MUNGE (Buciluă et al., 2006), with any other row in place of the nearest.
        """
        (own, targets), (others, _) = self.batch(rows[places]), self.batch(rows.roll(1)[places])
        shares = torch.rand(len(rows), 1, generator=generator) / 2
        swapped = torch.rand(len(rows), own.shape[1], generator=generator) < shares
        return others.where(swapped[places], own), targets

    def _collate(self, augment: bool, rows: list[int]) -> tuple[Any, Any]:
        return self.batch(torch.tensor(rows), torch.default_generator if augment else None)

    def _chunk_size(self) -> int:
        return max(16, _CHUNK_BYTES // sum(tensor.nbytes for tensor in tree_leaves(self.batch(torch.arange(1))[0])))

    def _preprocess(self, array: np.ndarray) -> Tensor:
        if array.dtype in (np.float16, np.float64):
            array = array.astype(np.float32)
        if array.ndim != 4:
            return torch.from_numpy(array)
        images = torch.from_numpy(array)
        if self.normalization is not None:
            # Whole lines of pixels vectorize; an innermost axis of three channels does not.
            mean, std = (np.tile(values, array.shape[2]) for values in self.normalization)
            images = images.float()
            images.flatten(2).mul_(torch.tensor(1 / 255 / std).float()).sub_(torch.tensor(mean / std).float())
        images = images.permute(0, 3, 1, 2)
        if self.size is not None and images.shape[2:] != height_and_width(self.size):
            images = functional.interpolate(images, height_and_width(self.size), mode="bilinear", antialias=True)
        return self._laid_out(images)

    def _laid_out(self, images: Tensor) -> Tensor:
        if self.channels_last:
            return images.contiguous(memory_format=torch.channels_last)
        # Grey images count as contiguous in both layouts, and only a copy resets the strides that convolutions go by.
        return images.clone(memory_format=torch.contiguous_format)


def spread_rows(split: Split, count: int) -> Tensor:
    """A fixed random sample of rows from all over the split, since data is often sorted by label."""
    return torch.randperm(len(split), generator=torch.Generator().manual_seed(0))[:count]
