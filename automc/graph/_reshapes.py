"""Learns where a reshape moves each channel, by making the same call on a tensor of the channels' positions."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.graph._trace import Call, Value

REARRANGEMENTS = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose", "movedim"),
    *("getitem", "expand", "expand_as", "contiguous", "repeat", "repeat_interleave", "tile", "narrow", "select"),
    *("roll", "flip", "swapaxes", "pixel_unshuffle"),
}


def marked(shape: tuple[int, ...], axis: int) -> Tensor:
    """Each element holds its own position along `axis`."""
    sizes = [-1 if each == axis else 1 for each in range(len(shape))]
    return torch.arange(shape[axis]).view(sizes).expand(shape)


def rearranged(call: Call, marks: Tensor) -> Tensor:
    source, marks = call.inputs[0], marks.contiguous()
    args, kwargs = tree_map_only(
        Value, lambda value: marks if value is source else torch.empty(value.shape), (call.args, call.kwargs)
    )
    (moved,) = tree_leaves(call.function(*args, **kwargs))
    return moved


def layout(marks: Tensor) -> tuple[list[int], NDArray[np.int64]]:
    """The axes along which the positions vary, and the positions along only those."""
    axes = [axis for axis in range(marks.ndim) if marks.diff(dim=axis).any()]
    return axes, marks[tuple(slice(None) if axis in axes else 0 for axis in range(marks.ndim))].numpy()


def keeps_order(positions: NDArray[np.int64], count: int) -> bool:
    """Whether the positions are those of a flattened image, channels first or last.

    A slice picks by position, and pruning moves those.
    """
    channels, times = np.arange(count), len(positions) // count
    return np.array_equal(positions, channels.repeat(times)) or np.array_equal(positions, np.tile(channels, times))


def source_axis(call: Call, axis: int) -> int | None:
    """The axis of a rearrangement's input that becomes this one of its output, whole and in order."""
    shape, width = call.inputs[0].shape, call.outputs[0].shape[axis]
    for candidate in (each for each, size in enumerate(shape) if size == width):
        axes, positions = layout(rearranged(call, marked(shape, candidate)))
        if axes == [axis] and np.array_equal(positions, np.arange(width)):
            return candidate
    return None
