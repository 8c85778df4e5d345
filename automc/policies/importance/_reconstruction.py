"""Ranks channels by the reconstruction error that their removal leaves."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Group, Structure
from automc.policies.importance._ranking import Loss, Ranking
from automc.policies.importance._readers import MOST_ROUNDS, Reader, rank_by_readers


def by_reconstruction(
    model: nn.Module, structure: Structure, inputs: Any, loss: Loss, out_of_time: Callable[[], bool] = lambda: False
) -> dict[str, Ranking]:
    """Repeatedly drops the channel that its readers, once refitted, miss least.

    This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on each reader's squared error, for whole channels.
    """
    return rank_by_readers(model, structure, inputs, Reader, _eliminate, out_of_time)


def _eliminate(group: Group, readers: list[Reader]) -> Ranking:
    fits = [_Fit(reader, group) for reader in readers]
    count = -(-group.width // MOST_ROUNDS)
    left = torch.arange(group.width)
    order: list[int] = []
    losses: list[float] = []
    while len(left):
        cost, weakest = torch.stack([fit.losses(left) for fit in fits]).sum(0).sort()
        going, left = left[weakest[:count]], left[weakest[count:]]
        order += going.tolist()
        losses += cost[:count].clamp_min(0).tolist()
        for fit in fits if len(left) else ():
            fit.drop(going)
    return Ranking(tuple(order), tuple(torch.tensor(losses).cumsum(0).tolist()))


class _Fit:
    """A reader, refitted as the channels go."""

    def __init__(self, reader: Reader, group: Group) -> None:
        self._columns = reader.columns(group)
        self._matrix = reader.matrix.clone()
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(reader.damped()))

    def losses(self, channels: Tensor) -> Tensor:
        columns = self._columns[channels]
        weights = self._matrix[columns]
        return (weights * torch.linalg.solve(self._inverse[columns[..., None], columns[:, None]], weights)).sum((1, 2))

    def drop(self, channels: Tensor) -> None:
        columns = self._columns[channels].flatten()
        shift = torch.linalg.solve(self._inverse[columns[:, None], columns], self._inverse[columns]).T
        self._matrix -= shift @ self._matrix[columns]
        self._inverse.addmm_(shift, self._inverse[columns], alpha=-1)
