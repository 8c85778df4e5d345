"""Reads and writes a layer and its batch normalisation as the one affine map that they are at inference."""

from typing import Any

import torch
from torch import Tensor, nn

from automc.graph import Layer


class Affine:
    def __init__(self, model: nn.Module, layer: Layer) -> None:
        self._layer: Any = model.get_submodule(layer.name)
        self._norm: Any = model.get_submodule(layer.norm) if layer.norm else None

    @property
    def has_offset(self) -> bool:
        return self._norm is not None or self._layer.bias is not None

    def matrix(self) -> Tensor:
        """A row for each output."""
        weight = self._layer.weight.detach().flatten(1)
        if self._norm is None:
            return weight
        return weight * (self._norm.weight.detach() * (self._norm.running_var + self._norm.eps).rsqrt())[:, None]

    @torch.no_grad()
    def assign(self, matrix: Tensor, offset: Tensor, mean: Tensor, variance: Tensor) -> None:
        """`mean` and `variance` are those of the new outputs."""
        weight, bias, norm = self._layer.weight, self._layer.bias, self._norm
        if norm is None:
            weight.copy_(matrix.view(weight.shape))
            if bias is not None:
                bias.copy_(offset)
            return
        # Each filter keeps its length, and so its effective learning rate. The statistics are the true ones, so
        # that training, which normalises by the batch, starts from this same function.
        stretch = weight.flatten(1).norm(dim=1).clamp_min(1e-8) / matrix.norm(dim=1).clamp_min(1e-8)
        weight.copy_((matrix * stretch[:, None]).view(weight.shape))
        norm.running_mean.copy_((mean - offset) * stretch + (0 if bias is None else bias))
        norm.running_var.copy_(variance * stretch**2)
        norm.weight.copy_((norm.running_var + norm.eps).sqrt() / stretch)
        norm.bias.copy_(mean)
