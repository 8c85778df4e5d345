"""Helpers for nests of arrays. An array of objects holds what no tensor can, such as strings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map


def take(nest: Any, rows: Tensor | slice) -> Any:
    """The given rows of every tensor and array in a nest."""

    def part(leaf: Any) -> Any:
        # numpy reads a tensor of one element as a number, and would drop the axis.
        return leaf[rows.cpu().numpy() if isinstance(leaf, np.ndarray) and isinstance(rows, Tensor) else rows]

    return tree_map(part, nest)


def has_targets(targets: Any) -> bool:
    """Data without labels has a row of no values for each example."""
    return any(0 not in leaf.shape for leaf in tree_leaves(targets))


def as_tensors(nest: Any) -> Any:
    """A copy, since the arrays may lie in shared memory."""
    return tree_map(lambda array: array if array.dtype == object else torch.tensor(array), nest)


def objects(values: Any) -> np.ndarray:
    return np.fromiter(values, object, len(values))
