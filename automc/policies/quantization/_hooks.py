"""What quantized and sparse layers do between the steps of training."""

from typing import Any

import torch
from torch import Tensor, nn

from automc.policies.quantization._simulation import quantized_layers
from automc.policies.quantization._sparsity import keep_most_important
from automc.trainers import Hook

_SPARSIFYING_ENDS, _MASK_UPDATES = 0.4, 40
_SETTLING_STARTS, _SETTLING_PULL = 0.95, 0.3
_DAMPENING, _STEPS_FOR_A_PULL = 0.55, 2


class GradualSparsity(Hook):
    """The cubic schedule of Zhu and Gupta (2018), by magnitude. Unlike theirs, a zero never comes back."""

    def __init__(self, model: nn.Module) -> None:
        masks = {name: layer.quantizer.mask for name, layer in quantized_layers(model).items()}
        self._initial = {name: 1 - float(mask.float().mean()) for name, mask in masks.items() if mask is not None}
        self._done = 0

    def has_compressed(self, progress: float) -> bool:
        return not self._initial or progress >= _SPARSIFYING_ENDS

    @torch.no_grad()
    def after_step(self, model: nn.Module, progress: float) -> None:
        due = int(min(progress / _SPARSIFYING_ENDS, 1) * _MASK_UPDATES)
        if due == self._done:
            return
        self._done = due
        for name, initial in self._initial.items():
            layer: Any = model.get_submodule(name)
            quantizer, final = layer.quantizer, layer.quantizer.layer.sparsity
            sparsity = final + (initial - final) * (1 - due / _MASK_UPDATES) ** 3
            importance = (layer.weight.abs() + 1e-20) * quantizer.mask
            quantizer.mask.copy_(keep_most_important(importance, sparsity, quantizer.scheme.sparsity))


class OscillationDampening(Hook):
    """Draws each weight towards its level, ever more strongly beside the optimizer's own steps.

    Left alone, a quarter of all 2-bit weights gather on the edge between two levels, and flip however low the learning
    rate is. This is the oscillation dampening of Nagel et al. (2022), kept apart from the loss as weight decay is.
    """

    def __init__(self) -> None:
        self._steps, self._settled = 0, False
        self._before: dict[str, Tensor] = {}

    @torch.no_grad()
    def after_step(self, model: nn.Module, progress: float) -> None:
        self._steps += 1
        layers = {name: layer for name, layer in quantized_layers(model).items() if layer.quantizer.rounds_weights}
        if progress >= _SETTLING_STARTS:
            if not self._settled:
                for layer in layers.values():
                    layer.weight.lerp_(layer.quantizer(layer.weight), _SETTLING_PULL)
            self._settled = True
        elif self._steps % _STEPS_FOR_A_PULL:
            self._before = {name: layer.weight.clone() for name, layer in layers.items()}
        else:
            strength = _STEPS_FOR_A_PULL * _DAMPENING * progress / (1 - progress) ** 0.7
            for name, layer in layers.items():
                stride = float((layer.weight - self._before[name]).norm() / layer.weight.norm().clamp_min(1e-12))
                layer.weight.lerp_(layer.quantizer(layer.weight), min(strength * stride, _SETTLING_PULL))
