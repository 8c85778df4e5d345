"""Reads and writes a layer and its batch normalisation as the one affine map that they are at inference."""

from typing import Any

import torch
from torch import Tensor, nn

from automc.core import Layer


class Affine:
    def __init__(self, model: nn.Module, layer: Layer) -> None:
        self._layer: Any = model.get_submodule(layer.name)
        self._norm: Any = model.get_submodule(layer.norm) if layer.norm else None

    @property
    def has_offset(self) -> bool:
        return self._norm is not None or self._layer.bias is not None

    @property
    def weight(self) -> Tensor:
        return self._layer.weight.detach()

    def gains(self) -> Tensor:
        """What the normalisation multiplies each output by."""
        if self._norm is None:
            return torch.ones(len(self.weight))
        return self._norm.weight.detach() * (self._norm.running_var + self._norm.eps).rsqrt()

    def matrix(self) -> Tensor:
        """A row for each output."""
        return self.weight.flatten(1) * self.gains()[:, None]

    def gains_for(self, matrix: Tensor) -> Tensor:
        """Those with which each filter keeps its length, and so its effective learning rate."""
        if self._norm is None:
            return self.gains()
        return matrix.norm(dim=1).clamp_min(1e-8) / self.weight.flatten(1).norm(dim=1).clamp_min(1e-8)

    @torch.no_grad()
    def assign(self, matrix: Tensor, gains: Tensor, offset: Tensor, mean: Tensor, variance: Tensor) -> None:
        """`mean` and `variance` are those of the new outputs."""
        weight, bias, norm = self._layer.weight, self._layer.bias, self._norm
        weight.copy_((matrix / gains[:, None]).view(weight.shape))
        if norm is None:
            if bias is not None:
                bias.copy_(offset)
            return
        # The statistics are the true ones, so that training, which normalises by the batch, starts from this function.
        norm.running_mean.copy_((mean - offset) / gains + (0 if bias is None else bias))
        norm.running_var.copy_(variance / gains**2)
        norm.weight.copy_((norm.running_var + norm.eps).sqrt() * gains)
        norm.bias.copy_(mean)
