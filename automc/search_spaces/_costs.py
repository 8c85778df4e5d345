"""Predicts what a point costs, without building its model."""

from collections.abc import Callable, Sequence
from copy import copy

from automc.core import FLOAT_BITS, Cost, Metrics, Point
from automc.search_spaces._correction import Correction
from automc.search_spaces._latency import LatencyModel
from automc.search_spaces._menu import Architecture, CompressionSpace

# Beside its weights, a layer stores some bytes for each output, and some for its nodes.
_FLOAT_BYTES, _INT8_BYTES, _PACKED_BYTES = (4, 90), (12, 290), (4, 310)
_MASK_NODE_BYTES, _BUCKET_NODE_BYTES, _UNPACKING_BYTES = 140, 240, 300


class CostModel:
    def __init__(self, menu: CompressionSpace, baseline: Metrics, latency: LatencyModel | None) -> None:
        self._menu, self._baseline, self._latency = menu, baseline, latency
        self._layers = menu.structure.layers
        self._whole = {cost: self._count(cost, menu.shape({})) for cost in ("macs", "params", "size_bytes")}
        self._correction = Correction(menu, latency) if latency else None
        self._corrected: Callable[[Point, Architecture], float] | None = None

    def fitted(self, timed: Sequence[tuple[Point, float]]) -> "CostModel":
        """With the latencies corrected by those that were measured."""
        fitted = copy(self)
        fitted._corrected = self._correction.fit(timed) if self._correction and timed else None
        return fitted

    def __call__(self, point: Point, cost: Cost) -> float:
        return self._of(point, self._menu.shape(point), cost)

    def metrics(self, point: Point, score: float) -> Metrics:
        shape = self._menu.shape(point)
        macs, params, size = (round(self._of(point, shape, cost)) for cost in ("macs", "params", "size_bytes"))
        return Metrics(score, self._of(point, shape, "latency_ms"), macs, params, size)

    def _of(self, point: Point, shape: Architecture, cost: Cost) -> float:
        if cost == "latency_ms" and self._corrected:
            return self._corrected(point, shape)
        if cost == "latency_ms":
            return self._latency(shape) if self._latency else self._baseline.latency_ms
        return max(1, getattr(self._baseline, cost) - self._whole[cost] + self._count(cost, shape))

    def _count(self, cost: str, shape: Architecture) -> int:
        if cost == "size_bytes":
            return self._bytes(shape)
        total = 0
        for name, (inputs, outputs) in shape.widths.items():
            layer = self._layers[name]
            if cost == "macs":
                total += layer.macs(inputs, outputs)
            else:
                vectors = 2 * bool(layer.norm) + (f"{name}.bias" in self._menu.structure.shapes)
                total += layer.weights(inputs, outputs) + outputs * vectors
        return total

    def _bytes(self, shape: Architecture) -> int:
        scheme = self._menu.scheme
        coded = {stored for stored in set(shape.formats.values()) if not scheme.is_plain(*stored)}
        total = float(_UNPACKING_BYTES * (len({bits for bits, _, _ in coded}) + bool(coded)))
        for name, (inputs, outputs) in shape.widths.items():
            weights = self._layers[name].weights(inputs, outputs)
            bits, _, sparsity = shape.formats.get(name, (FLOAT_BITS, FLOAT_BITS, 0.0))
            each_output, nodes = _FLOAT_BYTES if bits == FLOAT_BITS else _PACKED_BYTES if coded else _INT8_BYTES
            total += weights * (1 - sparsity) * bits / 8 + each_output * outputs + nodes
            if sparsity:
                total += weights / 8 + _MASK_NODE_BYTES
            if bits != FLOAT_BITS and isinstance(scheme.granularity, int) and weights > scheme.granularity * outputs:
                total += 2 * outputs * -(-weights // outputs // scheme.granularity) + _BUCKET_NODE_BYTES
        return round(total)


def useless_widths(menu: CompressionSpace, costs: CostModel) -> set[tuple[str, int]]:
    """Widths that are no faster than a wider one, in the precision that runs this model best."""
    reference = min(menu.fullest(), menu.fullest(int8=True), key=lambda point: costs(point, "latency_ms"))
    useless = set()
    for knob in menu.knobs:
        if knob.group:
            fastest = whole = costs(reference, "latency_ms")
            for width in filter(None, reversed(knob.options[:-1])):
                latency = costs(reference | {knob.name: width}, "latency_ms")
                if latency < fastest - 0.001 * whole:
                    fastest = latency
                else:
                    useless.add((knob.name, width))
    return useless
