"""Runs a float graph on calibration data, and keeps a small summary of some of its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import TensorProto, helper
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from automc.core import ModelFile
from automc.runtimes._onnx_graph import OnnxGraph
from automc.runtimes.backends._onnxruntime import Session
from automc.runtimes.backends._runner import Feed
from automc.runtimes.quantize._formats import Floats

_SAMPLE_VALUES, _FEWEST_SAMPLE_ROWS = 2**15, 128
_BATCH_VALUES = 2**22
# The examples of a large model stop at this many values in all, which take about a second.
_MOST_VALUES, _FEWEST_EXAMPLES = 2**29, 16
_MOST_VALUES_FOR_MEANS = 2**26
# About how many inner values a network has for each of its input's.
_GROWTH = 32
_LARGE_MATRIX = 2**16


@dataclass(frozen=True)
class TensorStatistics:
    """What calibration saw of a tensor. Each array has a column for each channel, and holds only finite values."""

    lows: Floats
    """A row for each example."""
    highs: Floats
    sample: Floats
    """A row for each of some positions, taken at random."""
    positions: int
    """The number that they were taken from."""
    is_finite: bool

    def mapped(self, function: Any) -> "TensorStatistics":
        """The statistics after a function that keeps the order of each channel's values."""
        return replace(self, lows=function(self.lows), highs=function(self.highs), sample=function(self.sample))


def observe(graph: OnnxGraph, axes: Mapping[str, int | None], inputs: Any, threads: int) -> dict[str, TensorStatistics]:
    """`axes` names the tensors, each with the axis of its channels, or None to take it as one channel."""
    probe, count = _Probe(graph, list(axes), threads), len(tree_leaves(inputs)[0])
    step = probe.batch_size or 1
    first = next(probe.batches(tree_map(lambda tensor: tensor[:step], inputs)))
    values = max(sum(output.size for output in first) // step, 1)
    count = min(count, max(_MOST_VALUES // values, _FEWEST_EXAMPLES))
    size = probe.batch_size or min(max(_BATCH_VALUES // values, 1), count)
    observers = [_Observer(axis, batches=-(-count // size)) for axis in axes.values()]
    for outputs in probe.batches(tree_map(lambda tensor: tensor[:count], inputs), size):
        for observer, output in zip(observers, outputs, strict=True):
            observer.add(torch.from_numpy(output))
    return {name: observer.statistics() for name, observer in zip(axes, observers, strict=True)}


def mean_by_channel(graph: OnnxGraph, names: list[str], inputs: Any, threads: int) -> list[Floats]:
    """Each tensor's mean for each place on its second axis, over the finite values of a few examples."""
    if not names:
        return []
    probe = _Probe(graph, names, threads)
    sums, counts, values = [torch.zeros(()) for _ in names], [0] * len(names), 0
    size = max(_BATCH_VALUES // sum(tensor[0].numel() * _GROWTH for tensor in tree_leaves(inputs)), 1)
    for outputs in probe.batches(inputs, size):
        for at, output in enumerate(outputs):
            others = [axis for axis in range(output.ndim) if axis != 1]
            sums[at] = sums[at] + torch.from_numpy(output).sum(others).nan_to_num(0, 0, 0)
            counts[at] += output.size // output.shape[1]
            values += output.size
        if values > _MOST_VALUES_FOR_MEANS:
            break
    return [(total / max(count, 1)).numpy() for total, count in zip(sums, counts, strict=True)]


class _Probe(Session):
    """A session that gives inner tensors. Large matrices are fed to it, as it would otherwise copy them thrice."""

    def __init__(self, graph: OnnxGraph, names: list[str], threads: int) -> None:
        probe = graph.copy()
        probe.outputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names]
        probe.set_nodes(probe.nodes)
        large = [name for name, array in probe.constants.items() if array.ndim == 2 and array.size >= _LARGE_MATRIX]
        self._matrices = {name: np.ascontiguousarray(probe.constants.pop(name)) for name in large}
        probe.inputs = graph.inputs + [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in self._matrices.items()
        ]
        super().__init__(ModelFile(probe.to_bytes()), threads)
        self.input_names, self._names = [slot.name for slot in graph.inputs], names

    def run(self, feed: Feed) -> list[NDArray[Any]]:
        outputs = zip(self._names, super().run(feed | self._matrices), strict=True)
        # Asked for an input, older runtimes give a view of the array that was fed, and do not keep that alive.
        return [feed.get(name, output) for name, output in outputs]


class _Observer:
    """Gathers one tensor's statistics, batch by batch."""

    def __init__(self, axis: int | None, batches: int) -> None:
        self._axis, self._batches = axis, batches
        self._parts: list[tuple[Tensor, Tensor, Tensor]] = []
        self._positions, self._channels, self._is_finite = 0, 1, True
        self._random = torch.Generator().manual_seed(0)

    def add(self, tensor: Tensor) -> None:
        tensor = torch.atleast_2d(tensor)
        if self._axis is not None:
            self._channels = tensor.shape[self._axis]
        # A detector's head has a row for each region, if there are any.
        if not tensor.numel():
            return
        if self._axis == -1:
            tensor = tensor.reshape(len(tensor), -1, self._channels).transpose(1, 2)
        else:
            tensor = tensor.reshape(len(tensor), self._channels, -1)
        lows, highs = tensor.amin(2), tensor.amax(2)
        if not (lows + highs).isfinite().all():
            self._is_finite, tensor = False, tensor.nan_to_num(0, 0, 0)
            lows, highs = tensor.amin(2), tensor.amax(2)
        length, positions = tensor.shape[2], len(tensor) * tensor.shape[2]
        rows = -(-max(_SAMPLE_VALUES // self._channels, _FEWEST_SAMPLE_ROWS) // self._batches)
        places = (
            torch.randint(positions, (rows,), generator=self._random) if rows < positions else torch.arange(positions)
        )
        self._parts.append((lows, highs, tensor[places // length, :, places % length]))
        self._positions += positions

    def statistics(self) -> TensorStatistics:
        nothing = torch.zeros(1, self._channels)
        lows, highs, sample = (
            torch.cat(each).numpy() for each in zip(*self._parts or [(nothing, nothing, nothing)], strict=True)
        )
        return TensorStatistics(lows, highs, sample, max(self._positions, 1), self._is_finite)
