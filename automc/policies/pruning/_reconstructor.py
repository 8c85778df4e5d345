"""Refits layers by least squares, so that a pruned model computes what the original did.

After He, Zhang and Sun (Channel Pruning, 2017): layers are refitted in order, each on the inputs that the pruned
model really gives it, and the last layer of a residual branch also makes up for the error in the shortcut. Unlike
theirs, the fit is pulled towards the existing weights, which lets a hundred images do.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Structure
from automc.policies.pruning._affine import Affine
from automc.policies.pruning._capture import LayerCapture, capture_layers, tappable

Rounder = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From a layer's weight, its outputs' gains and a sample of its centred inputs, the weight that can be stored."""

_ROWS_FOR_EACH_UNKNOWN = 12
_FEWEST_ROWS = 2048
_LARGEST_PRODUCT = 3e10
"""Bounds rows × unknowns², the work of one layer's fit."""


def sample_positions(visit: LayerCapture) -> Tensor:
    unknowns = visit.call[1][1][0].numel()
    rows = min(max(_FEWEST_ROWS, _ROWS_FOR_EACH_UNKNOWN * unknowns), int(_LARGEST_PRODUCT / unknowns**2))
    return torch.randperm(visit.positions, generator=torch.Generator().manual_seed(0))[: max(rows, _FEWEST_ROWS)]


class Reconstructor:
    """Remembers what each layer of the original computed on a sample."""

    def __init__(self, model: nn.Module, structure: Structure, inputs: Any) -> None:
        self._structure, self._inputs = structure, inputs
        self._targets: dict[str, tuple[Tensor, Tensor]] = {}
        self.outputs = capture_layers(model, structure, tappable(structure), inputs, self._remember)

    def _remember(self, visit: LayerCapture) -> bool:
        positions = sample_positions(visit)
        target = visit.rows(visit.output, positions)
        if visit.shortcut is not None:
            target = target + visit.rows(visit.shortcut, positions)
        self._targets[visit.name] = positions, target
        return False

    def refit(
        self,
        model: nn.Module,
        layers: Collection[str],
        kept_outputs: Mapping[str, tuple[int, ...]],
        rounders: Mapping[str, Rounder],
    ) -> Any:
        """Changes `model` in place, and returns its outputs on the sample."""

        def fit(visit: LayerCapture) -> bool:
            positions, target = self._targets[visit.name]
            if visit.name in kept_outputs:
                target = target[:, list(kept_outputs[visit.name])]
            if visit.shortcut is not None:
                target = target - visit.rows(visit.shortcut, positions)
            patches = visit.patches(positions)
            rows = _ROWS_FOR_EACH_UNKNOWN * patches.shape[1] + _FEWEST_ROWS
            affine = Affine(model, self._structure.layers[visit.name])
            _fit(affine, patches[:rows], target[:rows], rounders.get(visit.name))
            return True

        return capture_layers(model, self._structure, self._targets.keys() & set(layers), self._inputs, fit)


def _fit(affine: Affine, patches: Tensor, target: Tensor, rounder: Rounder | None) -> None:
    rows, unknowns = patches.shape
    centre = patches.mean(0) * affine.has_offset
    mean = target.mean(0) * affine.has_offset
    patches = patches - centre
    matrix = affine.matrix()
    error = target - mean - patches @ matrix.T
    # The fewer rows there are for each unknown, the more the existing weights count.
    ridge = (0.001 + 0.2 * unknowns / rows) * patches.square().sum() / unknowns + 1e-8
    if rows >= unknowns:
        change = _solve(patches.T @ patches, ridge, patches.T @ error)
    else:
        change = patches.T @ _solve(patches @ patches.T, ridge, error)
    matrix = matrix + change.T
    gains = affine.gains_for(matrix)
    if rounder:
        matrix = (
            rounder((matrix / gains[:, None]).view(affine.weight.shape), gains, patches).flatten(1) * gains[:, None]
        )
    # The offset comes last, so that it also corrects the bias that rounding leaves (Nagel et al., 2019).
    affine.assign(matrix, gains, mean - matrix @ centre, mean, (patches @ matrix.T).var(0, correction=0))


def _solve(gram: Tensor, ridge: Tensor, right: Tensor) -> Tensor:
    gram.diagonal().add_(ridge)
    return torch.linalg.solve(gram, right)
