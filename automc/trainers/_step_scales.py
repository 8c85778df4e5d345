"""Suits the optimizer's steps to layers whose inputs or outputs are far from unit scale.

A learning rate assumes activations of about 1. A weight that reads a column in the thousands is itself tiny, and one
step of the usual length ruins it; so is a weight that makes an output in the thousandths. The optimizer therefore
sees such a layer as it would be with normalised inputs and outputs, which is a diagonal preconditioner.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from automc.models import forward
from automc.trainers._modes import probing

_USUAL_RANGE, _USUAL_SPREAD = 32.0, 256.0
_LAYERS = nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d


@torch.no_grad()
def step_scales(model: nn.Module, inputs: Any) -> dict[Tensor, Tensor]:
    """What each parameter of an unusual layer is multiplied by, for the optimizer. Most models have none."""
    scales: dict[Tensor, Tensor] = {}

    def measure(layer: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if not arguments or getattr(layer, "groups", 1) > 1:
            return
        channels = arguments[0].movedim(-1 if isinstance(layer, nn.Linear) else 1, 0)
        columns = _column_scales(layer.weight, _rms(channels))
        size = _rms(output[None])[0]
        gain = 1 / size if 0 < size < 1 / _USUAL_RANGE else torch.ones_like(size)
        if gain > 1 or (columns != 1).any():
            scales[layer.weight] = _power_of_two(gain * columns).view(1, -1, *[1] * (layer.weight.ndim - 2))
            if layer.bias is not None:
                scales[layer.bias] = _power_of_two(gain)

    with probing(model), ExitStack() as hooks:
        for layer in model.eval().modules():
            if isinstance(layer, _LAYERS):
                hooks.enter_context(layer.register_forward_hook(measure))
        forward(model, inputs)
    return scales


def _column_scales(weight: Tensor, inputs: Tensor) -> Tensor:
    """The size of each input channel, or all ones if every size is usual."""
    weights = _rms(weight.transpose(0, 1))
    # A channel that is all but dead has a small size and an ordinary weight, and must not get long steps.
    least = ((weights * inputs).median() / weights).nan_to_num(1.0).clamp(max=1.0)
    sizes = torch.maximum(inputs, torch.where(least > 0, least, 1.0))
    if sizes.max() > _USUAL_RANGE or sizes.max() > _USUAL_SPREAD * sizes.min():
        return sizes
    return torch.ones_like(sizes)


def _rms(rows: Tensor) -> Tensor:
    return rows.float().nan_to_num(0.0, 0.0, 0.0).reshape(len(rows), -1).square().mean(1).sqrt()


def _power_of_two(values: Tensor) -> Tensor:
    """Multiplying by one, and dividing again, loses no digit."""
    return values.log2().round().exp2()


@contextmanager
def rescaled(scales: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """A context in which the parameters and their gradients are in the optimizer's units."""
    for parameter, scale in scales.items():
        parameter.data.mul_(scale)
        if parameter.grad is not None:
            parameter.grad.div_(scale)
    yield
    for parameter, scale in scales.items():
        parameter.data.div_(scale)
