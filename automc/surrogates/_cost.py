"""Predicts what a point costs, without building its model."""

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import lru_cache, partial
from math import prod

from automc.core import FLOAT_BITS, INT8, Cost, Metrics, Point
from automc.search_spaces import Architecture, CompressionSpace, Prices, price_options
from automc.surrogates import _priors as priors
from automc.surrogates._latency_correction import LatencyCorrection, Predictor

_COUNTED: tuple[Cost, ...] = ("macs", "params", "size_bytes")
_CACHED_LAYERS, _CACHED_COSTS = 50_000, 4096


class CostModel:
    """A point's MACs, parameters and size, by counting, and its latency, by the table."""

    def __init__(
        self, space: CompressionSpace, baseline: Metrics, latency: Callable[[Architecture], float] | None
    ) -> None:
        self._space, self._baseline, self._latency = space, baseline, latency
        self._layers = space.structure.layers
        self._table_groups = {
            table: group
            for group in space.structure.groups.values()
            for table in space.other_weights
            if (f"{table}.weight", 1) in group.tensors
        }
        """An embedding table narrows with the group that its vectors belong to."""
        self._whole = {cost: self._count(cost, space.architecture({})) for cost in _COUNTED}
        self._prices: dict[tuple[Cost, bool], Prices] = {}
        self._corrected: Predictor | None = None
        # The solver and the controllers ask about the same points again and again.
        self._names = [choice.name for choice in space.choices]
        self._decoded = lru_cache(_CACHED_LAYERS // (len(self._layers) + 1))(self._decode)
        self._cost = lru_cache(_CACHED_COSTS)(self._predict)

    def __call__(self, point: Point, cost: Cost) -> float:
        return self._cost(tuple(map(point.get, self._names)), cost)

    def fitted(self, timed: Sequence[tuple[Point, float]]) -> "CostModel":
        """A copy whose latencies are corrected by those that were measured."""
        fitted = copy(self)
        fitted._cost = lru_cache(_CACHED_COSTS)(fitted._predict)
        if self._latency and timed:
            table = partial(self._uncorrected, cost="latency_ms")
            fitted._corrected = LatencyCorrection(self._space, table, self._best_latencies()).fit(timed)
        return fitted

    def metrics(self, point: Point, score: float) -> Metrics:
        macs, params, size = (round(self(point, cost)) for cost in _COUNTED)
        return Metrics(score, self(point, "latency_ms"), macs, params, size)

    def prices(self, cost: Cost, int8: bool) -> Prices:
        """The uncorrected cost of the unpruned model with each option in turn. It is worked out once."""
        if (cost, int8) not in self._prices:
            self._prices[cost, int8] = price_options(
                {choice.name: choice.options for choice in self._space.choices},
                lambda point: self._uncorrected(point, self._space.architecture(point), cost),
                self._space.unpruned(int8),
            )
        return self._prices[cost, int8]

    def useless_widths(self) -> set[tuple[str, int]]:
        """The widths that are no faster than a wider one, in the precision that runs this model best."""
        useless, latencies = set(), self._best_latencies()
        for choice in self._space.widths:
            fastest = whole = latencies[choice.name][choice.uncompressed]
            for width in reversed(choice.narrower):
                if latencies[choice.name][width] < fastest - 0.001 * whole:
                    fastest = latencies[choice.name][width]
                else:
                    useless.add((choice.name, width))
        return useless

    def _best_latencies(self) -> Prices:
        in_float, in_int8 = (self(self._space.unpruned(int8), "latency_ms") for int8 in (False, True))
        return self.prices("latency_ms", int8=in_int8 < in_float)

    def _decode(self, options: tuple[int | None, ...]) -> tuple[Point, Architecture]:
        point = {name: option for name, option in zip(self._names, options, strict=True) if option is not None}
        return point, self._space.architecture(point)

    def _predict(self, options: tuple[int | None, ...], cost: Cost) -> float:
        point, architecture = self._decoded(options)
        if cost == "latency_ms" and self._corrected:
            return self._corrected(point, architecture)
        return self._uncorrected(point, architecture, cost)

    def _uncorrected(self, point: Point, architecture: Architecture, cost: Cost) -> float:
        factor = prod(choice.factor(cost, point) for choice in self._space.settings)
        if cost == "latency_ms":
            return factor * (self._latency(architecture) if self._latency else self._baseline.latency_ms)
        return max(1, factor * (getattr(self._baseline, cost) - self._whole[cost] + self._count(cost, architecture)))

    def _count(self, cost: Cost, architecture: Architecture) -> int:
        if cost == "size_bytes":
            return self._bytes(architecture)
        total = sum(self._other_weights(architecture).values()) if cost == "params" else 0
        for name, (inputs, outputs) in architecture.widths.items():
            layer, rank = self._layers[name], architecture.ranks.get(name)
            if cost == "macs":
                total += layer.macs(inputs, outputs, rank)
                continue
            total += layer.weights(inputs, outputs, rank)
            if layer.norm:
                total += 2 * outputs
            if f"{name}.bias" in self._space.structure.shapes:
                total += outputs
        return total

    def _other_weights(self, architecture: Architecture) -> dict[str, int]:
        counts = dict(self._space.other_weights)
        for table, group in self._table_groups.items():
            counts[table] = counts[table] * architecture.edits.widths.get(group.name, group.width) // group.width
        return counts

    def _stored_layers(self, architecture: Architecture) -> Iterator[tuple[str, int, int]]:
        """Each layer's name, weights and outputs. A factorised one comes twice."""
        for name, (inputs, outputs) in architecture.widths.items():
            layer = self._layers[name]
            if rank := architecture.ranks.get(name):
                yield name, layer.weights(inputs, 0, rank), rank
                yield name, layer.weights(0, outputs, rank), outputs
            else:
                yield name, layer.weights(inputs, outputs), outputs

    def _bytes(self, architecture: Architecture) -> int:
        scheme = self._space.scheme
        packed_bits = {stored[0] for stored in set(architecture.formats.values()) if not scheme.is_plain(*stored)}
        total = float(priors.UNPACKING_BYTES * (len(packed_bits) + 1)) if packed_bits else 0.0
        quantized_layer = priors.PACKED_LAYER_BYTES if packed_bits else priors.INT8_LAYER_BYTES
        for name, weights, outputs in self._stored_layers(architecture):
            bits, _, sparsity = architecture.formats.get(name, (FLOAT_BITS, FLOAT_BITS, 0.0))
            each_output, nodes = priors.FLOAT_LAYER_BYTES if bits == FLOAT_BITS else quantized_layer
            total += weights * (1 - sparsity) * bits / 8 + each_output * outputs + nodes
            if sparsity:
                total += weights / 8 + priors.MASK_NODE_BYTES
            if bits != FLOAT_BITS and isinstance(scheme.granularity, int) and weights > scheme.granularity * outputs:
                total += 2 * outputs * -(-weights // outputs // scheme.granularity) + priors.GROUP_NODE_BYTES
        usual_bits = INT8 if architecture.is_quantized else FLOAT_BITS
        for name, count in self._other_weights(architecture).items():
            total += count * architecture.edits.table_bits.get(name, usual_bits) / 8
        return round(total)
