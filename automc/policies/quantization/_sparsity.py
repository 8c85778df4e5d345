"""Chooses which weights become zeros."""

import torch
import torch.nn.functional as F
from torch import Tensor


def keep_most_important(importance: Tensor, sparsity: float, pattern: str) -> Tensor:
    """A mask of the weights that stay. `importance` is shaped like the weight, and is not negative."""
    count = round(sparsity * importance.numel())
    if pattern == "2:4":
        safe = _best_two_of_four(importance)
        importance, count = importance.masked_fill(safe, torch.inf), min(count, int((~safe).sum()))
    kept = torch.ones(importance.numel(), dtype=torch.bool, device=importance.device)
    kept[importance.flatten().topk(count, largest=False, sorted=False).indices] = False
    return kept.view(importance.shape)


def _best_two_of_four(importance: Tensor) -> Tensor:
    """The fours run along the input channels, as sparse tensor cores want them (Mishra et al., 2021)."""
    moved = importance.movedim(1, -1)
    rows = moved.flatten(1)
    fours = F.pad(rows, (0, -rows.shape[1] % 4), value=-1.0).unflatten(1, (-1, 4))
    best = torch.zeros_like(fours, dtype=torch.bool).scatter(2, fours.topk(2).indices, True)
    return best.flatten(1)[:, : rows.shape[1]].reshape(moved.shape).movedim(-1, 1)
