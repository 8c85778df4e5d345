"""Ranks channels by a group-sparse proximal gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Group, Structure
from automc.policies.importance._ranking import Loss, Ranking
from automc.policies.importance._readers import (
    MOST_ROUNDS,
    Reader,
    affordable_steps,
    order_of_vanishing,
    rank_by_readers,
    with_refitted_losses,
)

_STEPS_IN_A_ROUND = 24
_FEWEST_ROUNDS = 4
_POWER_ITERATIONS = 20


def by_proximal_gradient(
    model: nn.Module, structure: Structure, inputs: Any, loss: Loss, out_of_time: Callable[[], bool] = lambda: False
) -> dict[str, Ranking]:
    """Group-sparse proximal gradient, as in the channel pruning on GPU of PocketFlow (Wu et al., 2018).

    A gradient step on the next layer's squared error alternates with shrinking each channel's weights as a whole, by
    the threshold that zeroes a rising number of channels. PocketFlow stops at one width; here the number rises until
    none is left, which gives the order. Its steps are stochastic, with an adaptive size; these use the whole sample,
    with the size and momentum of FISTA (Beck and Teboulle, 2009). Every group is ranked on the unpruned model, and a
    channel's weights in all the layers that read it shrink together.
    """
    return rank_by_readers(model, structure, inputs, Reader, _rank, out_of_time)


def _rank(group: Group, readers: list[Reader]) -> Ranking:
    rate = 1 / max(_curvature(reader.covariance) for reader in readers)
    fits = [_Fit(reader, group) for reader in readers]
    rounds = min(max(affordable_steps(readers) // _STEPS_IN_A_ROUND, _FEWEST_ROUNDS), MOST_ROUNDS, group.width - 1)
    path = [_lengths(fits)]
    for done in range(1, rounds + 1):
        zeroed = group.width * done // (rounds + 1)
        for step in range(_STEPS_IN_A_ROUND):
            for fit in fits:
                # The threshold jumps in a round's first step, and momentum must not prolong the jump.
                fit.descend(rate, momentum=max(step - 1, 0) / (step + 2))
            lengths = _lengths(fits)
            shrunk = (lengths - lengths.kthvalue(zeroed).values).clamp_min(0)
            for fit in fits:
                fit.scale(shrunk / lengths.clamp_min(1e-20))
        path.append(shrunk)
    return with_refitted_losses(order_of_vanishing(torch.stack(path)), group, readers)


def _curvature(covariance: Tensor) -> float:
    """The largest eigenvalue, with a margin because power iteration approaches it from below."""
    vector = torch.randn(len(covariance), generator=torch.Generator().manual_seed(0))
    for _ in range(_POWER_ITERATIONS):
        vector = covariance @ (vector / vector.norm())
    return 1.1 * float(vector.norm())


class _Fit:
    """A reader's weights, as they shrink."""

    def __init__(self, reader: Reader, group: Group) -> None:
        self._covariance, self._columns = reader.covariance, reader.columns(group)
        # No gradient reaches the weights of a dead input, so they would outlast those of weak but useful ones.
        self._original = reader.matrix * (reader.covariance.diagonal() > 0)[:, None]
        self._weights = self._previous = self._original

    def descend(self, rate: float, momentum: float) -> None:
        ahead = self._weights.lerp(self._previous, -momentum)
        self._previous = self._weights
        self._weights = ahead.addmm_(self._covariance, ahead - self._original, alpha=-rate)

    def squares(self) -> Tensor:
        return self._weights.square().sum(1)[self._columns].sum(1)

    def scale(self, factors: Tensor) -> None:
        self._weights *= torch.ones(len(self._weights)).index_put_((self._columns,), factors[:, None])[:, None]


def _lengths(fits: list[_Fit]) -> Tensor:
    return torch.stack([fit.squares() for fit in fits]).sum(0).sqrt()
