"""Tells whether a fine-tune made a model worse, from a sample of held-out examples that is too small to be sure."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

HeldOutErrors = Callable[[nn.Module], list[float]]
"""Independent estimates of a model's error, from the same examples at each call. A single one is exact."""

_FOLDS = 8
# Training nearly always helps, and a few examples carry most of a confident classifier's divergence.
_STANDARD_ERRORS = 1.5


def pseudovalues(statistic: Callable[[Tensor], float], count: int) -> list[float]:
    """The jackknife's pseudovalues for a statistic of some of `count` rows. For a mean, they are the folds' means."""
    rows, folds = torch.arange(count), min(_FOLDS, count)
    whole = statistic(rows)
    return [folds * whole - (folds - 1) * statistic(rows[rows % folds != fold]) for fold in range(folds)]


def is_clearly_worse(errors: list[float], earlier: list[float]) -> bool:
    """A paired t-test, and a sign test, since one huge change would hide any harm from that. NaN counts as worse."""
    if not np.isfinite(errors).all():
        return True
    changes = np.subtract(errors, earlier)
    if (changes <= 0).sum() <= 1:
        return bool(changes.mean() > 0)
    return bool(changes.mean() > _STANDARD_ERRORS * changes.std(ddof=1) / np.sqrt(len(changes)))
