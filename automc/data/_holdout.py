"""The default split: a stratified share of the training data, set aside for validation."""

from typing import Any

import numpy as np

from automc.core import InputError
from automc.data._examples import Examples

_SHARE = 0.2
# Every trial is scored on the validation set, so more rows cost more trials than their steadiness is worth.
_MOST = 2000
_BANDS = 10


def hold_out(examples: Examples, targets: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and a stratified share to validate on. Each stratum keeps a group for training."""
    rng = np.random.default_rng(seed % 2**32)
    _, first_rows, group_of_row = np.unique(_groups(examples), return_index=True, return_inverse=True)
    strata = _strata(targets)[first_rows]
    shuffled = rng.permutation(len(strata))
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    _, firsts = np.unique(strata[by_stratum], return_index=True)
    spare = np.delete(by_stratum, firsts)
    if not len(spare):
        unit = "group" if examples.groups else "example"
        raise InputError(f"The training data has one {unit} of each class: too few to set a validation share aside")
    count = min(max(round(validation_share(len(targets)) * len(strata)), 1), len(spare))
    # Even steps through the sorted strata give each its share, even when there are more of them than rows to take.
    held = np.isin(group_of_row, spare[((np.arange(count) + 0.5) * len(spare) / count).astype(int)])
    return np.flatnonzero(~held), np.flatnonzero(held)


def validation_share(examples: int) -> float:
    return min(_SHARE, _MOST / examples)


def stratifiable(labels: Any, count: int) -> np.ndarray:
    """The classes or values that `hold_out` can balance, from boxes or a user's own targets."""
    if not isinstance(labels, np.ndarray) or labels.dtype == object or labels.ndim > 2:
        return np.zeros((count, 0))
    return labels if 2 * len(np.unique(labels)) <= count else labels.reshape(count, -1)


def _groups(examples: Examples) -> np.ndarray:
    """Each row's group, as a number. Without `data.group`, each row is a group."""
    if examples.groups is None:
        return np.arange(examples.count)
    known: dict[str, int] = {}
    for row, group in enumerate(examples.groups):
        if group is None or group == "":
            raise InputError(f"{examples.locate(row)}: the group is empty")
    return np.array([known.setdefault(str(group), len(known)) for group in examples.groups])


def _strata(targets: np.ndarray) -> np.ndarray:
    """Each row's class, its rarest label, or the band that its first value lies in."""
    if targets.ndim == 1:
        return targets
    if not targets.size:
        return np.zeros(len(targets))
    if np.isin(targets, (0, 1)).all():
        return np.where(targets.any(1), (targets / np.maximum(targets.sum(0), 1)).argmax(1), -1)
    return targets[:, 0].argsort().argsort() * min(_BANDS, len(targets) // 5) // len(targets)
