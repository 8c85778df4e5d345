"""Modules that stand in for some of onnx2torch's.

Its reshapes, broadcasts and slices are exported in a way that makes the exporter take the traced shapes for fixed, and
so the batch too. These are plain PyTorch.
"""

from typing import Any

import torch
from torch import Tensor, nn


class ConcatOverBatch(nn.Module):
    """A concatenation with constants that have a batch of one, such as a class token."""

    def __init__(self, axis: int, batched: int) -> None:
        super().__init__()
        self.axis, self.batched = axis, batched

    def forward(self, *tensors: Tensor) -> Tensor:
        rows = tensors[self.batched].shape[0]
        return torch.cat([tensor.expand(rows, *[-1] * (tensor.ndim - 1)) for tensor in tensors], self.axis)


class Chunk(nn.Module):
    """A split into equal parts."""

    def __init__(self, parts: int, axis: int) -> None:
        super().__init__()
        self.parts, self.axis = parts, axis

    def forward(self, tensor: Tensor) -> tuple[Tensor, ...]:
        return tensor.chunk(self.parts, self.axis)


class Reshape(nn.Module):
    """A reshape to constant or computed sizes, in which 0 keeps an axis."""

    def __init__(self, constant: list[int] | None = None) -> None:
        super().__init__()
        self.constant = constant

    def forward(self, tensor: Tensor, shape: Tensor) -> Tensor:
        sizes = _sizes(shape) if self.constant is None else self.constant
        return tensor.reshape([tensor.shape[axis] if size == 0 else size for axis, size in enumerate(sizes)])


class Expand(nn.Module):
    """A broadcast to computed sizes."""

    def forward(self, tensor: Tensor, shape: Tensor) -> Tensor:
        return tensor * tensor.new_ones(_sizes(shape))


class Slice(nn.Module):
    """A slice at constant places."""

    def __init__(self, slices: dict[int, slice]) -> None:
        super().__init__()
        self.slices = slices

    def forward(self, tensor: Tensor, *_places: Tensor) -> Tensor:
        for axis, part in self.slices.items():
            tensor = tensor[(*[slice(None)] * (axis % tensor.ndim), part)]
        return tensor


class Squeeze(nn.Module):
    """The removal of constant axes."""

    def __init__(self, axes: list[int]) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, tensor: Tensor, _axes: Tensor) -> Tensor:
        for axis in sorted((axis % tensor.ndim for axis in self.axes), reverse=True):
            tensor = tensor.select(axis, 0)
        return tensor


class SomeSizes(nn.Module):
    """A part of a shape. The exporter would take the converter's own for the whole shape."""

    def __init__(self, start: int, end: int | None) -> None:
        super().__init__()
        self.axes = slice(start, end)

    def forward(self, tensor: Tensor) -> Tensor:
        sizes: Any = tensor.shape[self.axes]
        return torch.stack(list(sizes)) if torch.jit.is_tracing() else torch.tensor(sizes, device=tensor.device)


def _sizes(shape: Tensor) -> list[Any]:
    return [shape[axis] for axis in range(len(shape))] if torch.jit.is_tracing() else shape.tolist()
