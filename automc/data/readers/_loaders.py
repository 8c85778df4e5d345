"""Walks a user's Dataset, DataLoader or iterable: every example once, in a repeatable order."""

from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import chain, islice
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
    default_collate,
)

from automc.core import InputError

_BATCH = 64
_BARE = Tensor | np.ndarray | Image.Image
# These choose an order, or weights, for a whole dataset. Any other sampler may be what sets a split apart.
_WHOLE = (SequentialSampler, RandomSampler, WeightedRandomSampler, DistributedSampler)


def batches(source: Any, split: Callable[[Any], Any]) -> tuple[Iterable[tuple[Any, Any]], int | None]:
    """Batches of (inputs, targets), and the number of examples where it is known. `split` is the task's `unpack`."""
    if isinstance(source, DataLoader):
        loader, count = _in_order(source, source.collate_fn)
        return (unpack(split(batch)) for batch in loader), count
    return _collated(map(split, items(source))), len(source) if is_indexed(source) else None


def items(source: Any) -> Iterator[Any]:
    """The examples one by one, before any `collate_fn`."""
    if isinstance(source, DataLoader):
        loader = _in_order(source, lambda given: given)[0]
        return iter(loader) if source.batch_sampler is None else chain.from_iterable(loader)
    return (source[row] for row in range(len(source))) if is_indexed(source) else iter(source)


def at_once(loader: DataLoader, split: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Every example, as one batch."""
    return unpack(split(loader.collate_fn(list(items(loader)))))


def as_first_drawn(loader: DataLoader) -> DataLoader:
    """A loader that repeats one epoch's examples, where the sampler would draw others each time.

    That will do if the user's own loader is the one that trains.
    """
    sampler = loader.batch_sampler
    if sampler is None or not is_indexed(loader.dataset) or isinstance(getattr(sampler, "sampler", None), _WHOLE):
        return loader
    return DataLoader(loader.dataset, batch_sampler=list(sampler), collate_fn=loader.collate_fn)


def unpack(item: Any) -> tuple[Any, Any]:
    """The target is None for an item that is only a tensor or an image."""
    if isinstance(item, tuple | list) and len(item) == 1 and isinstance(item[0], _BARE):
        return item[0], None
    if isinstance(item, _BARE):
        return item, None
    if not isinstance(item, tuple | list) or len(item) != 2:
        found = f"{len(item)} values" if isinstance(item, tuple | list) else f"a {type(item).__name__}"
        raise InputError(f"each item must be a pair of (inputs, target), not {found}")
    return item[0], item[1]


def is_indexed(source: Any) -> bool:
    return isinstance(source, Sized) and hasattr(source, "__getitem__") and not isinstance(source, IterableDataset)


def _collated(examples: Iterator[Any]) -> Iterator[Any]:
    while pairs := [unpack(item) for item in islice(examples, _BATCH)]:
        inputs, targets = map(list, zip(*pairs, strict=True))
        yield inputs if isinstance(inputs[0], Image.Image) else default_collate(inputs), targets


def _in_order(loader: DataLoader, collate: Callable[[Any], Any]) -> tuple[DataLoader, int | None]:
    """A loader of the same data, with no shuffling, no dropped batch and no workers."""
    dataset: Any = loader.dataset
    if not is_indexed(dataset):
        return DataLoader(dataset, loader.batch_size, collate_fn=collate), None
    if loader.batch_sampler is None:
        # The dataset makes the batches itself.
        sampler = None if isinstance(loader.sampler, _WHOLE) else loader.sampler
        return DataLoader(dataset, None, sampler=sampler, collate_fn=collate), None
    rows = _rows(loader.batch_sampler, len(dataset))
    return DataLoader(dataset, loader.batch_size or _BATCH, sampler=rows, collate_fn=collate), len(rows)


def _rows(batch_sampler: Any, count: int) -> list[int]:
    sampler = batch_sampler.sampler if type(batch_sampler) is BatchSampler else None
    if isinstance(sampler, _WHOLE):
        return list(range(count))
    first, second = (
        sorted(set(map(int, chain.from_iterable(batch_sampler) if sampler is None else sampler))) for _ in range(2)
    )
    if first != second:
        raise InputError("the sampler draws other examples in each epoch. Pass the Dataset, or a Subset of it")
    return first
