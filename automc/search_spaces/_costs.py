"""Predicts what a point costs, without building its model."""

from automc.core import Cost, Metrics, Point
from automc.search_spaces._latency import LatencyModel
from automc.search_spaces._menu import Menu, Shape

# An int8 layer also stores two scales, a zero point and a bias for each output, and a few more nodes.
_INT8_CHANNEL_BYTES, _INT8_LAYER_BYTES = 13, 330
_FLOAT_LAYER_BYTES = 150


class CostModel:
    def __init__(self, menu: Menu, baseline: Metrics, latency: LatencyModel | None) -> None:
        self._menu, self._baseline, self._latency = menu, baseline, latency
        self._layers = menu.structure.layers
        self._whole = {cost: self._count(cost, menu.shape({})) for cost in ("macs", "params", "size_bytes")}

    def __call__(self, point: Point, cost: Cost) -> float:
        return self._of(self._menu.shape(point), cost)

    def metrics(self, point: Point, score: float) -> Metrics:
        shape = self._menu.shape(point)
        macs, params, size = (round(self._of(shape, cost)) for cost in ("macs", "params", "size_bytes"))
        return Metrics(score, self._of(shape, "latency_ms"), macs, params, size)

    def _of(self, shape: Shape, cost: Cost) -> float:
        if cost == "latency_ms":
            return self._latency(shape) if self._latency else self._baseline.latency_ms
        return max(1, getattr(self._baseline, cost) - self._whole[cost] + self._count(cost, shape))

    def _count(self, cost: str, shape: Shape) -> int:
        total = 0
        for name, (inputs, outputs) in shape.widths.items():
            layer = self._layers[name]
            weights = layer.weights(inputs, outputs)
            if cost == "macs":
                total += layer.macs(inputs, outputs)
            elif cost == "params":
                total += weights + outputs * (2 * bool(layer.norm) + (f"{name}.bias" in self._menu.structure.shapes))
            elif name in shape.int8:
                total += weights + _INT8_CHANNEL_BYTES * outputs + _INT8_LAYER_BYTES
            else:
                total += 4 * (weights + outputs) + _FLOAT_LAYER_BYTES
        return total


def useless_widths(menu: Menu, costs: CostModel) -> set[tuple[str, int]]:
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
