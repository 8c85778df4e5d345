"""Ranks channels by discrimination-aware selection."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Group, Structure
from automc.models import forward
from automc.policies.importance._auxiliary_heads import head_loss
from automc.policies.importance._ranking import Loss, Ranking
from automc.policies.importance._readers import (
    MOST_ROUNDS,
    Reader,
    affordable_steps,
    rank_by_readers,
    with_refitted_losses,
)
from automc.policies.pruning import LayerCapture

_STEPS_IN_A_ROUND = 3
_FEWEST_ROUNDS = 8


def by_discrimination(
    model: nn.Module, structure: Structure, inputs: Any, loss: Loss, out_of_time: Callable[[], bool] = lambda: False
) -> dict[str, Ranking]:
    """Ranks channels by greedy selection on a joint loss of reconstruction and discrimination.

    Zhuang et al. (Discrimination-aware Channel Pruning for Deep Neural Networks, 2018).

    The next layer starts with none of the group's channels. It repeatedly takes the one whose weights have the largest
    gradient of its squared error plus an auxiliary head's loss, and is refitted to both. The last taken goes first.

    They put a head at the end of each of a few stages, and fine-tune the network with it. Here each reader has its own
    head, so that a gradient costs one layer's work, and only the heads are trained. Each loss counts as a share of its
    value without information, and a refit is least squares and a few preconditioned steps instead of SGD. Every group
    is ranked on the unpruned model, by the gradients of all the layers that read it.
    """
    with torch.no_grad():
        outputs = forward(model, inputs)
    return rank_by_readers(
        model, structure, inputs, partial(_HeadedReader, outputs=outputs, loss=loss), _select, out_of_time
    )


class _HeadedReader(Reader):
    """A reader with an auxiliary head on its output."""

    def __init__(self, model: nn.Module, capture: LayerCapture, outputs: list[Tensor], loss: Loss) -> None:
        super().__init__(model, capture)
        self.head: Callable[[Tensor], Tensor] | None = head_loss(self, capture, outputs, loss) if self.varies else None


def _select(group: Group, readers: list[_HeadedReader]) -> Ranking:
    fits = [_Fit(reader, group) for reader in readers]
    rounds = min(max(affordable_steps(readers) // (_STEPS_IN_A_ROUND + 1), _FEWEST_ROUNDS), MOST_ROUNDS)
    count = -(-group.width // rounds)
    taken, left = torch.arange(0), torch.arange(group.width)
    while len(left):
        squares = torch.stack([fit.squared_gradients(taken) for fit in fits]).sum(0)
        left = left[squares[left].argsort(descending=True, stable=True)]
        taken, left = torch.cat([taken, left[:count]]), left[count:]
    return with_refitted_losses(taken.flip(0), group, readers)


class _Fit:
    """A reader, refitted to the joint loss as it takes channels."""

    def __init__(self, reader: _HeadedReader, group: Group) -> None:
        self._reader, self._covariance = reader, reader.damped()
        self._columns, self._others = reader.columns(group), reader.other_columns(group)
        self._correlations = self._covariance @ reader.matrix
        # How far the head has drawn the weights from least squares. Each refit goes on from the last.
        self._correction = torch.zeros_like(reader.matrix)
        self._rate = 0.5

    def squared_gradients(self, taken: Tensor) -> Tensor:
        """The squared gradient of each of the group's channels, after a refit on those that are taken."""
        free = torch.cat([self._others, self._columns[taken].flatten()])
        factor = torch.linalg.cholesky(self._covariance[free[:, None], free])

        def solve(right: Tensor) -> Tensor:
            return torch.zeros_like(right).index_copy_(0, free, torch.cholesky_solve(right[free], factor))

        least_squares = solve(self._correlations)
        value, gradient = self._joint_loss(least_squares + self._correction)
        for _ in range(_STEPS_IN_A_ROUND if self._reader.head and len(free) else 0):
            correction = self._correction - self._rate * solve(gradient)
            new_value, new_gradient = self._joint_loss(least_squares + correction)
            if new_value < value:
                self._correction, value, gradient = correction, new_value, new_gradient
                self._rate = min(1.5 * self._rate, 1.0)
            else:
                self._rate /= 4
        return gradient.square().sum(1)[self._columns].sum(1)

    @torch.enable_grad()
    def _joint_loss(self, weights: Tensor) -> tuple[float, Tensor]:
        """The joint loss's value and its gradient."""
        change = weights - self._reader.matrix
        gradient = self._covariance @ change
        value = float((change * gradient).sum()) / 2
        if self._reader.head is None:
            return value, gradient
        discrimination = self._reader.head(weights.requires_grad_())
        return value + discrimination.item(), gradient + torch.autograd.grad(discrimination, weights)[0]
