"""Faster backward passes on a CPU, for two operators whose stock ones take most of a step.

oneDNN has no vectorised kernel for the weight gradient of a depthwise filter wider than 3, nor in bfloat16 for the
input gradient of a strided one, and its fallbacks are 10 to 30 times slower. Fused attention is several times slower
in bfloat16 than in float32.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from automc.models import is_transformer

_WIDEST_FAST_FILTER = 3


def fast_backward(model: nn.Module, device: str) -> AbstractContextManager[Any]:
    """A context for the forward pass. It adds a little to every operator, so other models do without."""
    convolutions = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    has_depthwise = any(1 < layer.groups == layer.in_channels for layer in convolutions)
    if device == "cpu" and (has_depthwise or is_transformer(model)):
        return _FastBackward()
    return nullcontext()


class _FastBackward(TorchFunctionMode):
    """Inside, depthwise convolutions and attention compute what they did, by other kernels."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.conv2d:
            return _conv2d(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            args, kwargs = tree_map_only(Tensor, _full_precision, (args, kwargs))
            with torch.autocast("cpu", enabled=False):
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _full_precision(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor


def _conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor:
    is_depthwise = input.ndim == 4 and 1 < groups == input.shape[1] == len(weight)
    if not is_depthwise or isinstance(padding, str):
        return torch.conv2d(input, weight, bias, stride, padding, dilation, groups)
    kind = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else input.dtype
    bias = None if bias is None else bias.to(kind)
    return _Depthwise.apply(input.to(kind), weight.to(kind), bias, _pair(stride), _pair(padding), _pair(dilation))


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class _Depthwise(torch.autograd.Function):
    """A depthwise convolution. `geometry` is its stride, padding and dilation."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, bias: Tensor | None, *geometry: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(images, weight)
        ctx.geometry = geometry
        stride, padding, dilation = geometry
        return torch.conv2d(images, weight, bias, stride, padding, dilation, len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (images, weight), (stride, padding, dilation) = ctx.saved_tensors, ctx.geometry

        def stock(gradient: Tensor, stride: tuple[int, int], which: int) -> Tensor:
            wanted = [which == place for place in range(3)]
            return torch.ops.aten.convolution_backward(
                gradient, images, weight, None, stride, padding, dilation, False, (0, 0), len(weight), wanted
            )[which]

        for_images = for_weight = for_bias = None
        if ctx.needs_input_grad[0] and stride != (1, 1) and images.dtype == torch.bfloat16:
            # A strided convolution is a whole one of which most outputs are thrown away.
            sides = zip(images.shape[2:], padding, dilation, weight.shape[2:], strict=True)
            shape = (*images.shape[:2], *(side + 2 * pad - gap * (taps - 1) for side, pad, gap, taps in sides))
            spread = torch.empty(shape, dtype=gradient.dtype, memory_format=torch.channels_last).zero_()
            spread[:, :, :: stride[0], :: stride[1]] = gradient
            for_images = stock(spread, (1, 1), 0)
        elif ctx.needs_input_grad[0]:
            for_images = stock(gradient, stride, 0)
        if ctx.needs_input_grad[1] and max(weight.shape[2:]) > _WIDEST_FAST_FILTER:
            for_weight = _weight_gradient(images, gradient, weight.shape, stride, padding, dilation)
        elif ctx.needs_input_grad[1]:
            for_weight = stock(gradient, stride, 1)
        if ctx.needs_input_grad[2]:
            for_bias = gradient.sum((0, 2, 3))
        return for_images, for_weight, for_bias, None, None, None


def _weight_gradient(
    images: Tensor,
    gradient: Tensor,
    shape: torch.Size,
    stride: tuple[int, int],
    padding: tuple[int, int],
    dilation: tuple[int, int],
) -> Tensor:
    """A depthwise convolution's weight gradient.

    It is a forward convolution too: of each plane of the input, with its output's gradient as the filter.
    """
    count, channels, height, width = images.shape
    planes = images.permute(2, 3, 0, 1).reshape(1, height, width, count * channels).permute(0, 3, 1, 2)
    filters = gradient.reshape(count * channels, 1, *gradient.shape[2:])
    # Stride and dilation change places. Rows that the stride left over give more taps than the filter has.
    taps = F.conv2d(planes, filters, None, dilation, padding, stride, count * channels)[0, :, : shape[2], : shape[3]]
    return taps.reshape(count, *shape).sum(0)
