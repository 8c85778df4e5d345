"""Predicts latency from a table that is measured on the target, for each layer's widths and precisions."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from math import ceil, log, prod

from automc.core import Kernel, KernelTime
from automc.search_spaces import Architecture, CompressionSpace
from automc.surrogates import _priors as priors

_TIMED_TOGETHER = 32


@dataclass(frozen=True)
class LatencyTable:
    """The measured times of single layers."""

    kernels: tuple[tuple[Kernel, KernelTime], ...]
    complete: bool
    """False if time ran out, and only the full widths are sure to have been timed."""


def measure_latencies(
    space: CompressionSpace,
    time_kernels: Callable[[Sequence[Kernel]], list[KernelTime]],
    out_of_time: Callable[[], bool],
    timers: int = 1,
) -> LatencyTable:
    """Times each layer at each width that one choice can give it. Two choices' effects are taken to multiply."""
    structure = space.structure
    precisions = (False, True) if space.architecture(space.unpruned(int8=True)).int8 else (False,)

    def kernels_with(groups: dict[str, int]) -> dict[Kernel, None]:
        changed = {
            name for each in groups for name in (*structure.groups[each].producers, *structure.groups[each].readers)
        }
        return {
            Kernel.of(structure.layers[name], inputs, outputs, int8): None
            for name, (inputs, outputs) in structure.widths(groups).items()
            if name in changed or not groups
            for int8 in precisions
        }

    wanted = kernels_with({})
    needed = len(wanted)
    # The middle widths come first, so that a table which is cut short still knows something of every group.
    cuts = [
        (abs(at - ceil(len(choice.narrower) / 2)), choice.group, width)
        for choice in space.widths
        if choice.group
        for at, width in enumerate(choice.narrower, start=1)
    ]
    for _, group, width in sorted(cuts):
        wanted |= kernels_with({group: width})
    kernels = list(wanted)
    times: list[KernelTime] = []
    while len(times) < len(kernels) and (len(times) < needed or not out_of_time()):
        times += time_kernels(kernels[len(times) : len(times) + timers * _TIMED_TOGETHER])
    return LatencyTable(tuple(zip(kernels, times, strict=False)), len(times) == len(kernels))


class LatencyModel:
    """An architecture's latency: the sum of its layers' times, of conversions between precisions, and of the rest."""

    def __init__(
        self, space: CompressionSpace, table: LatencyTable, float_ms: float, int8_ms: float, rescale: bool = False
    ) -> None:
        """`float_ms` and `int8_ms` are the two unpruned files' times. `rescale` fits a foreign table to them."""
        self._layers = space.structure.layers
        self._table = dict(table.kernels)
        self._known: dict[tuple[str, int, int, bool], tuple[float, float, float]] = {}
        self._feeds = {name: frozenset(layer.feeds) for name, layer in self._layers.items()}
        self._first = self._layers.keys() - frozenset().union(*self._feeds.values())
        self._volume = sum(layer.outputs * prod(layer.positions) for layer in self._layers.values())
        # What the table does not explain is sums, pooling and the call itself.
        self._rest = {False: 0.0, True: 0.0}
        whole = {False: float_ms, True: int8_ms}
        explained = {False: self(space.architecture({})), True: self(space.architecture(space.unpruned(int8=True)))}
        if rescale:
            factors = {int8: priors.FOREIGN_TABLE_SHARE * whole[int8] / explained[int8] for int8 in whole}
            self._table = {
                kernel: KernelTime(*(factors[kernel.int8] * each for each in astuple(time)))
                for kernel, time in self._table.items()
            }
            explained = {int8: priors.FOREIGN_TABLE_SHARE * ms for int8, ms in whole.items()}
        self._rest = {int8: max(0.0, whole[int8] - explained[int8]) for int8 in whole}
        self._known.clear()

    def __call__(self, architecture: Architecture) -> float:
        widths, in_int8 = architecture.widths, architecture.int8
        in_float = widths.keys() - in_int8
        total, entered = 0.0, self._first & widths.keys()
        for name, (inputs, outputs) in widths.items():
            work, _, leaving = self._times(name, inputs, outputs, name in in_int8)
            in_the_other_precision = self._feeds[name] & (in_float if name in in_int8 else in_int8)
            entered |= in_the_other_precision
            total += work
            if in_the_other_precision or not self._feeds[name]:
                total += leaving
        for name in entered:
            inputs, outputs = widths[name]
            total += self._times(name, inputs, outputs, name in in_int8)[1]
        mostly_int8 = len(in_int8) > len(in_float)
        # Half of the rest is taken to shrink with the layers' outputs, and half to stay.
        return total + self._rest[mostly_int8] / 2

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
        """A layer that reads several groups has widths which no single choice gives."""
        layer = self._layers[name]
        if (kernel := Kernel.of(layer, inputs, outputs, int8)) in self._table:
            return self._table[kernel].work
        alike = [other for other in self._table if other == Kernel.of(layer, other.inputs, other.outputs, int8)]
        near = min(alike, key=lambda other: abs(log(other.inputs / inputs)) + abs(log(other.outputs / outputs)))
        return self._table[near].work * layer.weights(inputs, outputs) / layer.weights(near.inputs, near.outputs)
