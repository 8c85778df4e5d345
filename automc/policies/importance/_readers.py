"""What the methods that look at data share: each layer that reads a group is a linear regression on its channels."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from automc.core import Group, Layer, Structure
from automc.policies.importance._ranking import Ranking, magnitude
from automc.policies.pruning import (
    Affine,
    LayerCapture,
    StopCapture,
    capture_layers,
    finite_rows,
    input_scales,
    refittable,
    sample_positions,
)

MOST_ROUNDS = 32
"""The channels of a wider group are decided several at a time."""
_MOST_UNKNOWNS = 5000
_RIDGE = 0.01
_WORK = 3e10
"""The multiply-accumulates that an iterative method should spend on one group."""


class Reader:
    """A layer that reads a group's channels, as a regression on the sample, scaled so that readers can be summed.

    Its inputs are centred and have a mean variance of 1. The variances of its outputs add up to 1.
    """

    def __init__(self, model: nn.Module, capture: LayerCapture) -> None:
        self._layer = capture.layer
        patches, matrix = self._regression(model, capture)
        covariance = patches.T @ patches / max(len(patches), 1)
        self.input_unit = float(covariance.diagonal().mean().sqrt())
        self.output_unit = float((matrix * (covariance @ matrix)).sum().clamp_min(0).sqrt())
        self.varies = self.output_unit > 1e-12
        self.covariance = covariance / self.input_unit**2 if self.varies else covariance
        self.matrix = matrix * (self.input_unit / self.output_unit) if self.varies else matrix
        """A column for each output."""

    def _regression(self, model: nn.Module, capture: LayerCapture) -> tuple[Tensor, Tensor]:
        """A sample of the layer's centred inputs, and its weights."""
        (patches,) = finite_rows(capture.patches(sample_positions(capture)))
        return centred(patches), Affine(model, capture.layer).matrix().T

    def columns(self, group: Group) -> Tensor:
        """For each of the group's channels, its indices among the layer's flattened inputs."""
        area = len(self.matrix) // self._layer.inputs
        return (torch.from_numpy(group.readers[self._layer.name])[..., None] * area + torch.arange(area)).flatten(1)

    def other_columns(self, group: Group) -> Tensor:
        """The inputs that are not the group's, as after a concatenation."""
        return torch.from_numpy(np.delete(np.arange(len(self.matrix)), self.columns(group).flatten().numpy()))

    def damped(self) -> Tensor:
        """The covariance for a fit that is pulled towards the existing weights, as the reconstruction's is."""
        variances, damped = self.covariance.diagonal(), self.covariance.clone()
        squares = input_scales(self.matrix.T, variances, self._layer.inputs).square()
        damped.diagonal().add_(_RIDGE * (variances * squares).mean() / squares)
        return damped


AnyReader = TypeVar("AnyReader", bound=Reader)


def rank_by_readers(
    model: nn.Module,
    structure: Structure,
    inputs: Any,
    read: Callable[[nn.Module, LayerCapture], AnyReader],
    rank: Callable[[Group, list[AnyReader]], Ranking],
    out_of_time: Callable[[], bool],
) -> dict[str, Ranking]:
    """Ranks each group as soon as one forward pass has met all its readers, so that few are held at once.

    A group is ranked by magnitude if its readers cannot be refitted, are too wide to invert, or never vary,
    or if time has run out. A layer that runs several times is judged by its first call.
    """
    rankings = {name: magnitude(model, structure, group) for name, group in structure.groups.items()}
    usable = {name for name in refittable(structure) if is_invertible(structure.layers[name])}
    readers_of = {name: sorted(usable & group.readers.keys()) for name, group in structure.groups.items()}
    # For each layer, the groups that it reads and that are not ranked yet.
    waiting: dict[str, list[str]] = {}
    for name, layers in readers_of.items():
        for layer in layers:
            waiting.setdefault(layer, []).append(name)
    met: dict[str, AnyReader] = {}

    def gather(capture: LayerCapture) -> None:
        if capture.layer.name in met or not waiting[capture.layer.name]:
            return
        if out_of_time():
            raise StopCapture
        met[capture.layer.name] = read(model, capture)
        for name in [name for name in waiting[capture.layer.name] if met.keys() >= set(readers_of[name])]:
            readers = [met[layer] for layer in readers_of[name] if met[layer].varies]
            if readers and not out_of_time():
                rankings[name] = rank(structure.groups[name], readers)
            for layer in readers_of[name]:
                waiting[layer].remove(name)
                if not waiting[layer]:
                    del met[layer]
        if not any(waiting.values()):
            raise StopCapture

    if not out_of_time():
        capture_layers(model, structure, waiting, inputs, gather)
    return rankings


def is_invertible(layer: Layer) -> bool:
    """Whether the covariance of its inputs is small enough to invert."""
    return layer.weights(layer.inputs, 1) <= _MOST_UNKNOWNS


def centred(rows: Tensor) -> Tensor:
    # Taking off the first row leaves a constant column at exactly zero, which a rounded mean does not.
    rows = rows - rows[:1]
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
