"""Reads and writes a layer and its batch normalisation as the one affine map that they are at inference."""

from math import log
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.core import Layer

_USUAL_SPREAD = 3.0
"""Channels whose weights are within this factor of the median's count as alike."""


class Affine:
    """A view of a layer as a matrix, with a row for each output, and an offset."""

    def __init__(self, model: nn.Module, layer: Layer) -> None:
        self._layer: Any = model.get_submodule(layer.name)
        self._norm: Any = model.get_submodule(layer.norm) if layer.norm else None
        self._bias: Tensor | None = getattr(self._layer, "bias", None)
        self._transposed = layer.transposed

    @property
    def has_offset(self) -> bool:
        return self._norm is not None or self._bias is not None

    @property
    def weight(self) -> Tensor:
        """The layer's own, with its outputs on the first axis."""
        weight = self._layer.weight.detach()
        return weight.transpose(0, 1) if self._transposed else weight

    def gains(self) -> Tensor:
        """What the normalisation multiplies each output by."""
        if self._norm is None:
            return torch.ones(len(self.weight))
        return self._norm.weight.detach() * (self._norm.running_var + self._norm.eps).rsqrt()

    def matrix(self) -> Tensor:
        """A row for each output."""
        return self.weight.flatten(1) * self.gains()[:, None]

    def gains_for(self, matrix: Tensor) -> Tensor:
        """The gains with which each filter keeps its length, and so its effective learning rate."""
        if self._norm is None:
            return self.gains()
        return matrix.norm(dim=1).clamp_min(1e-8) / self.weight.flatten(1).norm(dim=1).clamp_min(1e-8)

    @torch.no_grad()
    def assign(self, matrix: Tensor, gains: Tensor, mean: Tensor, centre: Tensor, patches: Tensor) -> None:
        """Sets the map that takes inputs at `centre` to outputs at `mean`. `patches` are a sample, less `centre`."""
        weight, bias, norm = self.weight, self._bias, self._norm
        offset = mean - matrix @ centre
        weight.copy_((matrix / gains[:, None]).reshape(weight.shape))
        if norm is None:
            if bias is not None:
                bias.copy_(offset)
            return
        # The statistics are the true ones, so that training, which normalises by the batch, starts from this function.
        norm.running_mean.copy_((mean - offset) / gains + (0 if bias is None else bias))
        norm.running_var.copy_((patches @ matrix.T).var(0, correction=0) / gains**2)
        norm.weight.copy_((norm.running_var + norm.eps).sqrt() * gains)
        norm.bias.copy_(mean)


def input_scales(matrix: Tensor, variances: Tensor, channels: int) -> Tensor:
    """For each column of a layer's matrix, the size of its channel's weights, relative to the others.

    Inputs may differ in scale by a million, as raw columns of a table do, and their weights then differ inversely.
    A penalty on changing a weight must be measured in these units, or the largest input would set it for all.
    """
    sizes = matrix.square().mean(0).view(channels, -1).mean(1).repeat_interleave(matrix.shape[1] // channels)
    # An input that is not read yet may still be of use.
    sizes = sizes + 0.1 * (sizes * variances).sum() / variances.sum().clamp_min(1e-20) + 1e-30
    return F.softshrink((sizes / sizes.median()).log() / 2, log(_USUAL_SPREAD)).exp()


def damping_of(energy: Tensor, rows: int, unknowns: int, prior: float = 0.01) -> Tensor:
    """What a fit adds to its Gram matrix's diagonal, whose mean is `energy`.

    The fewer rows there are for each unknown, the more the existing weights count.
    """
    return (prior + 0.2 * unknowns / rows) * energy + 1e-8
