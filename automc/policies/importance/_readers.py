"""What the methods that look at data share: each layer that reads a group is a linear regression on its channels."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from automc.core import Group, Layer, Structure
from automc.policies.importance._ranking import Ranking, magnitude
from automc.policies.pruning import Affine, LayerCapture, capture_layers, sample_positions, tappable

MOST_ROUNDS = 32
"""The channels of a wider group are decided several at a time."""
_MOST_UNKNOWNS = 5000
_RIDGE = 0.01
_WORK = 3e10
"""The multiply-accumulates that an iterative method aims to spend on one group."""


class Reader:
    """A layer on the sample, in units that let readers be summed.

    Its inputs are centred and have a mean variance of 1. The variances of its outputs add up to 1.
    """

    def __init__(self, model: nn.Module, layer: Layer, visit: LayerCapture) -> None:
        self._layer = layer
        patches = centred(visit.patches(sample_positions(visit)))
        covariance = patches.T @ patches / len(patches)
        matrix = Affine(model, layer).matrix().T
        self.input_unit = float(covariance.diagonal().mean().sqrt())
        self.output_unit = float((matrix * (covariance @ matrix)).sum().clamp_min(0).sqrt())
        self.varies = self.output_unit > 1e-12
        self.covariance = covariance / self.input_unit**2 if self.varies else covariance
        self.matrix = matrix * (self.input_unit / self.output_unit) if self.varies else matrix
        """A column for each output."""

    def columns(self, group: Group) -> Tensor:
        """For each of the group's channels, its indices among the layer's flattened inputs."""
        area = self._layer.weights(1, 1)
        return (torch.from_numpy(group.readers[self._layer.name])[..., None] * area + torch.arange(area)).flatten(1)

    def other_columns(self, group: Group) -> Tensor:
        """The inputs that are not the group's, as after a concatenation."""
        return torch.from_numpy(np.delete(np.arange(len(self.matrix)), self.columns(group).flatten().numpy()))

    def damped(self) -> Tensor:
        """The covariance for a fit that is pulled towards the existing weights, as the repair's is."""
        return self.covariance + _RIDGE * torch.eye(len(self.covariance))


AnyReader = TypeVar("AnyReader", bound=Reader)


def rank_by_readers(
    model: nn.Module,
    structure: Structure,
    inputs: Any,
    read: Callable[[nn.Module, Layer, LayerCapture], AnyReader],
    rank: Callable[[Group, list[AnyReader]], Ranking],
) -> dict[str, Ranking]:
    """Ranks each group as soon as one forward pass has met all its readers, so that few are held at once.

    A group is ranked by magnitude if its readers cannot be refitted, are too wide to invert, or never vary.
    """
    rankings = {name: magnitude(model, structure, group) for name, group in structure.groups.items()}
    usable = {name for name in tappable(structure) if _fits(structure.layers[name])}
    waiting = {name: usable & group.readers.keys() for name, group in structure.groups.items()}
    met: dict[str, AnyReader] = {}

    def gather(visit: LayerCapture) -> bool:
        met[visit.name] = read(model, structure.layers[visit.name], visit)
        for name, layers in list(waiting.items()):
            if visit.name in layers and layers <= met.keys():
                if readers := [met[layer] for layer in sorted(layers) if met[layer].varies]:
                    rankings[name] = rank(structure.groups[name], readers)
                del waiting[name]
        for layer in met.keys() - set().union(*waiting.values()):
            del met[layer]
        return False

    capture_layers(model, structure, set().union(*waiting.values()), inputs, gather)
    return rankings


def _fits(layer: Layer) -> bool:
    return layer.weights(layer.inputs, 1) <= _MOST_UNKNOWNS


def centred(rows: Tensor) -> Tensor:
    # Taking off the first row leaves a constant column at exactly zero, which a rounded mean does not.
    rows = rows - rows[0]
    return rows - rows.mean(0)


def affordable_steps(readers: Sequence[Reader]) -> int:
    """How many gradients of these readers' squared error a method should take."""
    return int(_WORK / sum(len(reader.matrix) * reader.matrix.numel() for reader in readers))


def order_of_vanishing(path: Tensor) -> Tensor:
    """Channels as they reach zero for good, given a row of their sizes for each step of a rising penalty.

    Of those that vanish in one step, the smaller goes first.
    """
    last = ((path > 0) * torch.arange(len(path))[:, None]).amax(0)
    by_size = path.gather(0, last[None])[0].argsort(stable=True)
    return by_size[last[by_size].argsort(stable=True)]


def with_refitted_losses(order: Tensor, group: Group, readers: Sequence[Reader]) -> Ranking:
    """Measures an order by the share of its readers' variance that a least-squares refit cannot restore."""
    losses = torch.zeros(group.width)
    for reader in readers:
        others, columns = reader.other_columns(group), reader.columns(group)[order.flip(0)]
        inputs = torch.cat([others, columns.flatten()])
        # A Cholesky factor splits the variance into what each input adds to those before it.
        added = torch.linalg.cholesky(reader.damped()[inputs[:, None], inputs]).T @ reader.matrix[inputs]
        losses += added[len(others) :].square().reshape(group.width, -1).sum(1).flip(0)
    return Ranking(tuple(order.tolist()), tuple(losses.cumsum(0).tolist()))
