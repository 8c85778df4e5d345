"""A user's task gets its targets as the data gives them: tensors in their nest, and anything else as objects."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import default_collate

from automc.core import InputError
from automc.data._nests import objects

_ARRAY = Tensor | np.ndarray


def from_examples(targets: Sequence[Any]) -> Any:
    """Stacked as a default DataLoader would, where they are numbers of one shape."""
    if all(isinstance(each, Mapping) and each.keys() == targets[0].keys() for each in targets):
        return {key: from_examples([each[key] for each in targets]) for key in targets[0]}
    if all(isinstance(leaf, _ARRAY | Number) for leaf in tree_leaves(list(targets))):
        with suppress(RuntimeError, TypeError):
            return tree_map(Tensor.numpy, default_collate(list(targets)))
    return objects(targets)


def from_batches(batches: Sequence[Any], counts: Sequence[int]) -> Any:
    """One row for each example, from what a `collate_fn` made of `counts` examples at a time."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {key: from_batches([each[key] for each in batches], counts) for key in first}
    if _are_nests(batches, counts):
        parts = [from_batches(part, counts) for part in zip(*batches, strict=True)]
        if isinstance(first, tuple):
            return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)
        return parts
    for batch, count in zip(batches, counts, strict=True):
        if not _has_rows(batch, count):
            raise InputError(f"a batch of {count} inputs needs as many targets, along the first axis of each tensor")
    if isinstance(first, _ARRAY):
        joined = np.concatenate([each.numpy(force=True) if isinstance(each, Tensor) else each for each in batches])
        return joined.astype(object) if joined.dtype.kind in "US" else joined
    return objects([target for batch in batches for target in batch])


def is_uneven(batches: Sequence[Any], counts: Sequence[int]) -> bool:
    """Whether a tensor of targets was padded to each batch's own length."""
    if isinstance(batches[0], Mapping):
        return any(is_uneven([each[key] for each in batches], counts) for key in batches[0])
    if _are_nests(batches, counts):
        return any(is_uneven(part, counts) for part in zip(*batches, strict=True))
    return len({each.shape[1:] for each in batches if isinstance(each, _ARRAY)}) > 1


def is_dense(labels: Any) -> bool:
    """Whether a target may be tied to places in the image, as a mask or a list of boxes is."""
    first = tree_leaves([leaf[0] for leaf in tree_leaves(labels)])
    return any(getattr(each, "ndim", 0) >= 2 or hasattr(each, "getpixel") for each in first)


def _has_rows(value: Any, count: int) -> bool:
    if isinstance(value, _ARRAY):
        return value.shape[:1] == (count,)
    return isinstance(value, list | tuple) and len(value) == count


def _are_nests(batches: Sequence[Any], counts: Sequence[int]) -> bool:
    """A list may hold each example's target, or several kinds of target, each for the whole batch."""
    if not all(isinstance(batch, list | tuple) for batch in batches) or len(set(map(len, batches))) > 1:
        return False
    if any(len(batch) != count for batch, count in zip(batches, counts, strict=True)):
        return True
    return counts[0] > 1 and all(_has_rows(each, len(batch)) for batch in batches for each in batch)
