"""Imitates one int8 layer in PyTorch, to estimate its harm without exporting a file."""

from typing import Any

import torch
from torch import Tensor, nn

from automc.models import forward
from automc.runtimes import ACTIVATION_LEVELS, WEIGHT_LEVELS


@torch.no_grad()
def outputs_with_int8(model: nn.Module, name: str, inputs: Any) -> list[Tensor]:
    """The model's outputs when this layer's weights and input are rounded. The model is left as it was."""
    layer: Any = model.get_submodule(name)
    weight = layer.weight.data
    steps = weight.abs().amax(tuple(range(1, weight.ndim)), keepdim=True).clamp_min(1e-12) / WEIGHT_LEVELS
    layer.weight.data = (weight / steps).round() * steps
    try:
        with layer.register_forward_pre_hook(lambda _, args: (_rounded(args[0]), *args[1:])):
            return forward(model, inputs)
    finally:
        layer.weight.data = weight


def _rounded(tensor: Tensor) -> Tensor:
    step = (tensor.max().clamp_min(0) - tensor.min().clamp_max(0)).clamp_min(1e-6) / ACTIVATION_LEVELS
    return (tensor / step).round() * step
