"""The data's digest. Runs resume by it, so it must never change for data that has not."""

import hashlib
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from automc.data._split import Split
from automc.data.storage._disk_cache import chunks_of


def digest_of(splits: Mapping[str, Split], settings: object, nested_targets: bool) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for name, split in sorted(splits.items()):
        digest.update(repr((name, tree_map(_form, split.arrays))).encode())
        if nested_targets:
            digest.update(repr(tree_map(_form, split.labels)).encode())
        for array in tree_leaves((split.labels, split.arrays)):
            if array.dtype == object:
                digest.update(repr(tree_map(_content, array.tolist())).encode())
            else:
                for chunk in chunks_of(array):
                    digest.update(chunk.reshape(-1).data)
    return digest.hexdigest()


def _form(array: np.ndarray) -> tuple[tuple[int, ...], str]:
    return array.shape, array.dtype.str


def _content(leaf: Any) -> object:
    """A value to hash, which is the same in every process. Neither an object's repr nor a tensor's pickle is."""
    if isinstance(leaf, str | bytes | int | float | None):
        return leaf
    if isinstance(leaf, set | frozenset):
        return sorted(repr(_content(each)) for each in leaf)
    if isinstance(leaf, Tensor):
        leaf = leaf.numpy(force=True)
    elif getattr(leaf, "__dict__", None) and not hasattr(leaf, "__array_interface__"):
        return tree_map(_content, vars(leaf))
    return hashlib.sha256(pickle.dumps(leaf, protocol=4)).hexdigest()
