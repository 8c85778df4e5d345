"""What quantized and sparse layers do between the steps of training."""

from typing import Any

import torch
from torch import nn

from automc.policies._simulation import quantized_layers
from automc.policies._sparsity import keep_most_important
from automc.trainers import Hook

_THINNING_ENDS, _THINNINGS = 0.4, 40
_SETTLING_STARTS, _SETTLING_PULL = 0.95, 0.3


class GradualSparsity(Hook):
    """The cubic schedule of Zhu and Gupta (2018), by magnitude. Unlike theirs, a zero never comes back."""

    def __init__(self, model: nn.Module) -> None:
        masks = {name: layer.quantizer.mask for name, layer in quantized_layers(model).items()}
        self._initial = {name: 1 - float(mask.float().mean()) for name, mask in masks.items() if mask is not None}
        self._done = 0

    @torch.no_grad()
    def after_step(self, model: nn.Module, progress: float) -> None:
        due = int(min(progress / _THINNING_ENDS, 1) * _THINNINGS)
        if due == self._done:
            return
        self._done = due
        for name, initial in self._initial.items():
            layer: Any = model.get_submodule(name)
            quantizer, final = layer.quantizer, layer.quantizer.layer.sparsity
            sparsity = final + (initial - final) * (1 - due / _THINNINGS) ** 3
            importance = (layer.weight.abs() + 1e-20) * quantizer.mask
            quantizer.mask.copy_(keep_most_important(importance, sparsity, quantizer.scheme.sparsity))


class Settling(Hook):
    """Near the end, moves each weight towards its level, so that it stays there.

    Weights on the edge between two levels flip however low the learning rate is, which leaves batch normalisation
    with the statistics of other weights (Nagel et al., 2022).
    """

    def __init__(self) -> None:
        self._done = False

    @torch.no_grad()
    def after_step(self, model: nn.Module, progress: float) -> None:
        if progress >= _SETTLING_STARTS and not self._done:
            self._done = True
            for layer in quantized_layers(model).values():
                layer.weight.lerp_(layer.quantizer(layer.weight), _SETTLING_PULL)


def training_hooks(model: nn.Module) -> tuple[Hook, ...]:
    return GradualSparsity(model), Settling()
