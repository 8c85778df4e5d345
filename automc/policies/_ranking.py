"""Orders each group's channels, from the first to go to the last. One order serves every width."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from automc.graph import Group, Structure
from automc.policies._affine import Affine
from automc.policies._repair import sample_positions
from automc.policies._tap import Visit, tap, tappable

_MOST_UNKNOWNS = 5000
_MOST_STEPS = 32


@dataclass(frozen=True)
class Ranking:
    order: tuple[int, ...]
    losses: tuple[float, ...]
    """The method's own measure of what is lost, once each channel and those before it are gone."""


def by_magnitude(model: nn.Module, structure: Structure, inputs: Any) -> dict[str, Ranking]:
    """Li et al. (Pruning Filters, 2017), with squared weights summed over every layer that touches the channel."""
    return {name: _magnitude(model, structure, group) for name, group in structure.groups.items()}


def _magnitude(model: nn.Module, structure: Structure, group: Group) -> Ranking:
    energy = torch.zeros(group.width)
    for (name, axis), rows in group.tensors.items():
        if name.removesuffix(".weight") in structure.layers:
            shares = model.get_parameter(name).detach().square().movedim(axis, 0).flatten(1).sum(1)
            energy += (shares / shares.sum().clamp_min(1e-20))[rows].sum(1)
    losses, order = energy.sort()
    return Ranking(tuple(order.tolist()), tuple(losses.cumsum(0).tolist()))


def by_reconstruction(model: nn.Module, structure: Structure, inputs: Any) -> dict[str, Ranking]:
    """Repeatedly drops the channel that its readers, once refitted, miss least.

    This is Optimal Brain Surgeon (Hassibi and Stork, 1993) on each reader's squared error, for whole channels.
    A group whose readers cannot be refitted, or are too wide to invert, is ranked by magnitude.
    """
    rankings = by_magnitude(model, structure, inputs)
    usable = {name for name in tappable(structure) if _fits(structure, name)}
    waiting = {name: usable & group.readers.keys() for name, group in structure.groups.items()}
    covariances: dict[str, Tensor] = {}

    def gather(visit: Visit) -> bool:
        patches = visit.patches(sample_positions(visit))
        patches = patches - patches.mean(0)
        covariances[visit.name] = patches.T @ patches / len(patches)
        for name, layers in list(waiting.items()):
            if visit.name in layers and layers <= covariances.keys():
                group = structure.groups[name]
                readers = [_Reader(model, structure, group, layer, covariances[layer]) for layer in sorted(layers)]
                rankings[name] = _eliminate(group.width, readers)
                del waiting[name]
        for layer in covariances.keys() - set().union(*waiting.values()):
            del covariances[layer]
        return False

    tap(model, structure, set().union(*waiting.values()), inputs, gather)
    return rankings


def _fits(structure: Structure, name: str) -> bool:
    layer = structure.layers[name]
    return layer.weights(layer.inputs, 1) <= _MOST_UNKNOWNS


class _Reader:
    """A layer that reads the group, refitted as the channels go."""

    def __init__(self, model: nn.Module, structure: Structure, group: Group, name: str, covariance: Tensor) -> None:
        layer = structure.layers[name]
        area = layer.weights(1, 1)
        self._columns = (torch.from_numpy(group.readers[name])[..., None] * area + torch.arange(area)).flatten(1)
        matrix = Affine(model, layer).matrix().T
        self._matrix = matrix / (matrix * (covariance @ matrix)).sum().clamp_min(1e-20).sqrt()
        ridge = 0.01 * covariance.diagonal().mean() + 1e-12
        self._inverse = torch.linalg.inv(covariance + ridge * torch.eye(len(covariance)))

    def losses(self, channels: Tensor) -> Tensor:
        columns = self._columns[channels]
        weights = self._matrix[columns]
        return (weights * torch.linalg.solve(self._inverse[columns[..., None], columns[:, None]], weights)).sum((1, 2))

    def drop(self, channels: Tensor) -> None:
        columns = self._columns[channels].flatten()
        shift = torch.linalg.solve(self._inverse[columns[:, None], columns], self._inverse[columns]).T
        self._matrix -= shift @ self._matrix[columns]
        self._inverse.addmm_(shift, self._inverse[columns], alpha=-1)


def _eliminate(width: int, readers: list[_Reader]) -> Ranking:
    left = torch.arange(width)
    order: list[int] = []
    losses: list[float] = []
    while len(left):
        cost, weakest = torch.stack([reader.losses(left) for reader in readers]).sum(0).sort()
        count = -(-width // _MOST_STEPS)
        going, left = left[weakest[:count]], left[weakest[count:]]
        order += going.tolist()
        losses += cost[:count].clamp_min(0).tolist()
        for reader in readers if len(left) else ():
            reader.drop(going)
    return Ranking(tuple(order), tuple(torch.tensor(losses).cumsum(0).tolist()))


RANKINGS: dict[str, Callable[[nn.Module, Structure, Any], dict[str, Ranking]]] = {
    "magnitude": by_magnitude,
    "reconstruct": by_reconstruction,
}
