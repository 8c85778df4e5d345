"""Rounds and thins a layer's weights without training, and has the weights that are left make up for each error.

This is GPTQ (Frantar et al., 2023), with the inputs in order of their energy. With a mask it is SparseGPT (Frantar and
Alistarh, 2023), except that the whole mask is chosen beforehand.
"""

import numpy as np
import torch
from torch import Tensor

from automc.policies.pruning import damping_of, input_scales
from automc.policies.quantization._quantizer import Quantizer, midpoints
from automc.policies.quantization._sparsity import keep_most_important

_MOST_UNKNOWNS = 5000
_COLUMNS_AT_ONCE = 64
_UNEVEN = 30
"""Past this ratio of their `input_scales`, no one scale suits all the weights of an output."""


@torch.no_grad()
def round_weights(
    quantizer: Quantizer, sparsity: float, weight: Tensor, gains: Tensor, patches: Tensor | None = None
) -> Tensor:
    """Fits `quantizer`, and returns unrounded weights which it rounds well.

    `gains` are what each output is later multiplied by. Without `patches`, a sample of centred inputs, each weight
    simply takes its nearest code.
    """
    rows = weight.flatten(1)
    if patches is None or rows.shape[1] > _MOST_UNKNOWNS:
        _fit(quantizer, sparsity, weight, rows * gains[:, None])
        return weight.clone()
    gram = (patches.T @ patches).double()
    scales = input_scales(rows * gains[:, None], gram.diagonal(), weight.shape[1]).float()
    energies, squares = gram.diagonal().clone(), scales.square()
    if quantizer.rounds_weights and scales.max() > _UNEVEN * scales.min():
        sizes = weight.square().movedim(1, 0).flatten(1).mean(1).sqrt()
        quantizer.equalise(weight, sizes.clamp_min(sizes[sizes > 0].min()) / sizes.max())
        energies *= squares
    order = energies.argsort(descending=True)
    damping = damping_of((gram.diagonal() * squares).mean(), *patches.shape)
    gram.diagonal().add_(damping / squares)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram[order][:, order]))
    _fit(quantizer, sparsity, weight, rows * gains[:, None] * inverse.diagonal()[order.argsort()].rsqrt().float())
    adjusted = _compensate(quantizer, rows, order, torch.linalg.cholesky(inverse, upper=True).float())
    return adjusted[:, order.argsort()].reshape(weight.shape)


def _fit(quantizer: Quantizer, sparsity: float, weight: Tensor, effect: Tensor) -> None:
    if quantizer.mask is not None:
        quantizer.mask.copy_(keep_most_important(effect.abs().view(weight.shape), sparsity, quantizer.scheme.sparsity))
    if quantizer.rounds_weights:
        quantizer.fit(weight)


def _compensate(quantizer: Quantizer, rows: Tensor, order: Tensor, factor: Tensor) -> Tensor:
    """GPTQ's loop: rounds each column, and spreads its error over the later ones.

    It is in numpy, whose calls cost a fraction of torch's: there are several for each column.
    """

    def columns_of(values: Tensor) -> np.ndarray:
        return values.expand(rows.shape)[:, order].T.contiguous().numpy()

    columns, spread = columns_of(rows), factor.numpy()
    kept = None if quantizer.mask is None else columns_of(quantizer.mask.flatten(1))
    if quantizer.rounds_weights:
        scales, levels = columns_of(quantizer.scales()), quantizer.levels().numpy()
        edges = midpoints(quantizer.levels()).numpy()
    errors = np.zeros_like(columns)
    for start in range(0, len(columns), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(columns))
        for at in range(start, end):
            columns[at] -= spread[start:at, at] @ errors[start:at]
            stored = columns[at]
            if quantizer.rounds_weights:
                stored = levels[edges.searchsorted(stored / scales[at])] * scales[at]
            errors[at] = (columns[at] - (stored if kept is None else stored * kept[at])) / spread[at, at]
        columns[end:] -= spread[start:end, end:].T @ errors[start:end]
    return torch.from_numpy(columns).T
