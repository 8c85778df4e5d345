"""Predicts latency from a table that is measured on the target, for each layer's widths and precisions."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from math import prod

import numpy as np

from automc.core import Kernel, KernelTime
from automc.runtimes import LatencyTimer
from automc.search_spaces._menu import Architecture, CompressionSpace

_TIMED_TOGETHER = 32
_EXPLAINED_SHARE = 0.85


@dataclass(frozen=True)
class LatencyTable:
    kernels: tuple[tuple[Kernel, KernelTime], ...]
    complete: bool
    """False if time ran out, and only the full widths are sure to have been timed."""


def measure_latencies(menu: CompressionSpace, timer: LatencyTimer, out_of_time: Callable[[], bool]) -> LatencyTable:
    """Times each layer at each width that one knob can give it. Two knobs' effects are taken to multiply."""
    structure = menu.structure
    shapes = [structure.widths({})]
    shapes += [
        structure.widths({knob.group: width}) for knob in menu.knobs if knob.group for width in knob.options if width
    ]
    precisions = (False, True) if menu.shape(menu.fullest(int8=True)).int8 else (False,)
    wanted = (
        Kernel.of(structure.layers[name], inputs, outputs, int8)
        for shape in shapes
        for name, (inputs, outputs) in shape.items()
        for int8 in precisions
    )
    kernels = list(dict.fromkeys(wanted))
    needed = len({Kernel.of(layer, layer.inputs, layer.outputs, False) for layer in structure.layers.values()})
    times: list[KernelTime] = []
    while len(times) < len(kernels) and (len(times) < needed * len(precisions) or not out_of_time()):
        times += timer.kernels(kernels[len(times) : len(times) + _TIMED_TOGETHER])
    return LatencyTable(tuple(zip(kernels, times, strict=False)), len(times) == len(kernels))


class LatencyModel:
    def __init__(
        self, menu: CompressionSpace, table: LatencyTable, float_ms: float, int8_ms: float, rescale: bool = False
    ) -> None:
        """`float_ms` and `int8_ms` are the two unpruned files' times. `rescale` fits a foreign table to them."""
        self._layers = menu.structure.layers
        self._table = dict(table.kernels)
        self._known: dict[tuple[str, int, int, bool], tuple[float, float, float]] = {}
        self._first = self._layers.keys() - {name for layer in self._layers.values() for name in layer.feeds}
        self._volume = sum(layer.outputs * prod(layer.positions) for layer in self._layers.values())
        # What the table does not explain is sums, pooling and the call itself.
        self._rest = [0.0, 0.0]
        whole = [float_ms, int8_ms]
        explained = [self(menu.shape({})), self(menu.shape(menu.fullest(int8=True)))]
        if rescale:
            factors = [_EXPLAINED_SHARE * time / part for time, part in zip(whole, explained, strict=True)]
            self._table = {
                kernel: KernelTime(*(factors[kernel.int8] * each for each in astuple(time)))
                for kernel, time in self._table.items()
            }
            explained = [_EXPLAINED_SHARE * time for time in whole]
        self._rest = [max(0.0, time - part) for time, part in zip(whole, explained, strict=True)]
        self._known.clear()

    def __call__(self, shape: Architecture) -> float:
        total = 0.0
        entered = self._first & shape.widths.keys()
        for name, (inputs, outputs) in shape.widths.items():
            int8 = name in shape.int8
            work, _, leaving = self._times(name, inputs, outputs, int8)
            feeds = self._layers[name].feeds
            unlike = [other for other in feeds if (other in shape.int8) != int8 and other in shape.widths]
            entered.update(unlike)
            total += work + leaving * bool(unlike or not feeds)
        for name in entered:
            inputs, outputs = shape.widths[name]
            total += self._times(name, inputs, outputs, name in shape.int8)[1]
        # Half of the rest is taken to shrink with the layers' outputs, and half to stay.
        return total + self._rest[2 * len(shape.int8) > len(shape.widths)] / 2

    def _times(self, name: str, inputs: int, outputs: int, int8: bool) -> tuple[float, float, float]:
        key = name, inputs, outputs, int8
        if key not in self._known:
            layer = self._layers[name]
            full = self._table[Kernel.of(layer, layer.inputs, layer.outputs, int8)]
            if layer.depthwise:
                work = self._nearest(name, inputs, outputs, int8)
            else:
                work = self._nearest(name, inputs, layer.outputs, int8) / full.work
                work *= self._nearest(name, layer.inputs, outputs, int8)
            rest = self._rest[int8] / 2 * outputs * prod(layer.positions) / self._volume
            entering, leaving = full.entering * inputs / layer.inputs, full.leaving * outputs / layer.outputs
            self._known[key] = work * layer.repeats + rest, entering, leaving
        return self._known[key]

    def _nearest(self, name: str, inputs: int, outputs: int, int8: bool) -> float:
        """A layer that reads several groups has widths which no single knob gives."""
        layer = self._layers[name]
        if (kernel := Kernel.of(layer, inputs, outputs, int8)) in self._table:
            return self._table[kernel].work
        alike = [other for other in self._table if other == Kernel.of(layer, other.inputs, other.outputs, int8)]
        near = min(alike, key=lambda other: abs(np.log(other.inputs / inputs)) + abs(np.log(other.outputs / outputs)))
        return self._table[near].work * layer.weights(inputs, outputs) / layer.weights(near.inputs, near.outputs)
