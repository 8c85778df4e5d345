import numpy as np

from automc.core import InputError

_SHARE = 0.2
# Every trial is scored on the validation set, so more rows cost more trials than their steadiness is worth.
_MOST = 2000


def hold_out(labels: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on, and a stratified share to validate on. Each class keeps a row for training."""
    rng = np.random.default_rng(seed % 2**32)
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, firsts = np.unique(labels[by_class], return_index=True)
    spare = np.delete(by_class, firsts)
    if not len(spare):
        raise InputError("The training data has one example of each class: too few to set a validation share aside")
    count = min(max(round(_SHARE * len(labels)), 1), _MOST, len(spare))
    # Even steps through the sorted classes give each its share, even when there are more classes than rows to take.
    held = np.zeros(len(labels), bool)
    held[spare[((np.arange(count) + 0.5) * len(spare) / count).astype(int)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)
