"""Ranks channels by the reconstruction error that their removal leaves."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Group, Structure
from automc.policies.importance._ranking import Loss, Ranking
from automc.policies.importance._readers import MOST_ROUNDS, Reader, centred, rank_by_readers
from automc.policies.pruning import Affine, LayerCapture, finite_rows, sample_positions

_MOST_EXACT_UNKNOWNS = 2500
_POSITIONS_FOR_CHANNELS = 1024


def by_reconstruction(
    model: nn.Module, structure: Structure, inputs: Any, loss: Loss, out_of_time: Callable[[], bool] = lambda: False
) -> dict[str, Ranking]:
    """Repeatedly drops the channel that its readers, once refitted, miss least.

    This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on each reader's squared error, for whole channels. A
    channel under a layer norm is also missed for its part in the variance that the others are divided by.
    """
    norm_losses: dict[str, Tensor] = {}

    def note(name: str, _norm: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if args and args[0].shape == output.shape:
            norm_losses[name] = _norm_losses(args[0].movedim(structure.layer_norms[name], -1))

    with ExitStack() as hooks:
        for name in structure.layer_norms:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(note, name)))
        rank = partial(eliminate, norm_losses=norm_losses)
        return rank_by_readers(model, structure, inputs, _ChannelReader, rank, out_of_time)


class _ChannelReader(Reader):
    """A reader that, if it is a wide convolution, keeps only the covariance of its channels.

    The taps of its kernel then count as uncorrelated. The whole covariance would take hundreds of times the work, and
    a small sample does not determine it.
    """

    def _regression(self, model: nn.Module, capture: LayerCapture) -> tuple[Tensor, Tensor]:
        layer = capture.layer
        if layer.weights(1, 1) == 1 or layer.weights(layer.inputs, 1) <= _MOST_EXACT_UNKNOWNS:
            return super()._regression(model, capture)
        patches = capture.patches(tuple(indices[:_POSITIONS_FOR_CHANNELS] for indices in sample_positions(capture)))
        (rows,) = finite_rows(patches.unflatten(1, (layer.inputs, -1)).mT.flatten(0, 1))
        return centred(rows), Affine(model, layer).matrix().T.reshape(layer.inputs, -1)


def _norm_losses(inputs: Tensor) -> Tensor:
    """For each channel of a layer norm's input, the relative squared error that its removal causes in the others.

    Without a channel that holds a share s of the variance, they grow by s/2. A refit undoes only the mean of that.
    """
    (rows,) = finite_rows(inputs.reshape(-1, inputs.shape[-1]))
    squares = (rows - rows.mean(1, keepdim=True)).square()
    return (squares / squares.sum(1, keepdim=True).clamp_min(1e-20)).var(0, correction=0) / 4


def eliminate(group: Group, readers: Sequence[Reader], norm_losses: Mapping[str, Tensor] | None = None) -> Ranking:
    """Backward elimination: the order in which channels go, if the readers are refitted after each."""
    fits = [_Fit(reader, group) for reader in readers]
    through_norms = torch.zeros(group.width)
    for name, losses_by_channel in (norm_losses or {}).items():
        if (rows := group.tensors.get((f"{name}.weight", 0))) is not None:
            through_norms += losses_by_channel[rows].sum(1)
    count = -(-group.width // MOST_ROUNDS)
    left = torch.arange(group.width)
    order: list[int] = []
    losses: list[float] = []
    while len(left):
        cost, weakest = (torch.stack([fit.losses(left) for fit in fits]).sum(0) + through_norms[left]).sort()
        going, left = left[weakest[:count]], left[weakest[count:]]
        order += going.tolist()
        losses += cost[:count].clamp_min(0).tolist()
        if len(left):
            for fit in fits:
                fit.drop(going)
    return Ranking(tuple(order), tuple(torch.tensor(losses).cumsum(0).tolist()))


class _Fit:
    """A reader, refitted as the channels go."""

    def __init__(self, reader: Reader, group: Group) -> None:
        self._columns = reader.columns(group)
        self._matrix = reader.matrix.clone(memory_format=torch.contiguous_format)
        self._inverse = torch.cholesky_inverse(torch.linalg.cholesky(reader.damped())).contiguous()
        self._alive = torch.ones(len(self._matrix), dtype=torch.bool)

    def losses(self, channels: Tensor) -> Tensor:
        columns = self._columns[channels]
        if columns.shape[1] == 1:
            return (self._matrix.norm(dim=1).square() / self._inverse.diagonal())[columns[:, 0]]
        weights = self._matrix[columns]
        return (weights @ weights.mT * self._inverse[columns[..., None], columns[:, None]].inverse()).sum((1, 2))

    def drop(self, channels: Tensor) -> None:
        columns = self._columns[channels].flatten()
        rows = self._inverse[columns]
        shift = rows.T @ rows[:, columns].inverse()
        self._matrix.addmm_(shift, self._matrix[columns], alpha=-1)
        self._inverse.addmm_(shift, rows, alpha=-1)
        self._alive[columns] = False
        # Leaving out the dropped inputs makes the later rounds cheaper, but is a copy, so it waits until it pays.
        if self._alive.float().mean() < 0.8:
            alive = self._alive
            self._columns = (alive.cumsum(0) - 1)[self._columns]
            self._matrix, self._inverse, self._alive = self._matrix[alive], self._inverse[alive][:, alive], alive[alive]
