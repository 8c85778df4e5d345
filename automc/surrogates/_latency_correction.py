"""Learns, from the files that trials have timed, what the latency table cannot see.

The table times layers one by one. In a whole file, a width or a precision also decides which layout the runtime uses
between them, and so what pooling, joining and reordering cost.
"""

from collections.abc import Callable, Sequence
from math import log, prod

import numpy as np
from numpy.typing import NDArray

from automc.core import Point
from automc.search_spaces import Architecture, CompressionSpace, Prices
from automc.surrogates import _priors as priors

Predictor = Callable[[Point, Architecture], float]

_REWEIGHTINGS = 3
_LEAST_SHARE = 0.5
"""Of the table's prediction, however far a point is from those that were timed."""


class LatencyCorrection:
    """A Bayesian linear regression of the latency table's errors."""

    def __init__(self, space: CompressionSpace, table: Predictor, prices: Prices) -> None:
        """`prices` are the table's latencies with each option, in the precision that runs this model best."""
        self._space, self._table = space, table
        self._savings = {
            choice.name: {
                option: prices[choice.name][choice.uncompressed] - ms for option, ms in prices[choice.name].items()
            }
            for choice in space.widths
        }
        self._positions = {name: prod(layer.positions) for name, layer in space.structure.layers.items()}

    def fit(self, timed: Sequence[tuple[Point, float]]) -> Predictor:
        """From points and their measured milliseconds, a function that predicts those of any point."""
        points = [(point, self._space.architecture(point)) for point, _ in timed]
        measured, predicted = np.array([ms for _, ms in timed]), np.array([self._table(*each) for each in points])
        terms = np.array([self._terms(*each, ms) for each, ms in zip(points, predicted, strict=True)])
        variances = usual = (priors.TIMING_NOISE * measured) ** 2
        for _ in range(_REWEIGHTINGS):
            weights = terms.T @ np.linalg.solve(terms @ terms.T + np.diag(variances), measured - predicted)
            # A file that was timed at a busy moment fits badly, and so counts for less.
            variances = usual + (measured - predicted - terms @ weights) ** 2

        def predict(point: Point, architecture: Architecture) -> float:
            ms = self._table(point, architecture)
            return max(ms + float(self._terms(point, architecture, ms) @ weights), _LEAST_SHARE * ms)

        return predict

    def _terms(self, point: Point, architecture: Architecture, ms: float) -> NDArray[np.float64]:
        """The regression's features, each scaled by its prior deviation."""
        factors = [choice.factor("latency_ms", point) for choice in self._space.settings]
        terms = [priors.TABLE_SCALE_DEVIATION * ms]
        terms += [priors.MIXING_DEVIATION * ms * share for share in self._mixing(architecture)]
        terms += [priors.FACTOR_DEVIATION * ms * log(factor) for factor in factors]
        saving = priors.SAVING_DEVIATION * prod(factors)
        terms += [saving * options.get(point.get(name, -1), 0.0) for name, options in self._savings.items()]
        return np.array(terms)

    def _mixing(self, architecture: Architecture) -> tuple[float, float]:
        """The shares of all activations that are in the rarer precision, and that cross to the other."""
        int8, floats = architecture.int8, architecture.widths.keys() - architecture.int8
        if not int8 or not floats:
            return 0.0, 0.0
        total = in_int8 = crossing = 0
        for name, (_, outputs) in architecture.widths.items():
            volume, others = outputs * self._positions[name], floats if name in int8 else int8
            total += volume
            if name in int8:
                in_int8 += volume
            if not others.isdisjoint(self._space.structure.layers[name].feeds):
                crossing += volume
        return min(in_int8, total - in_int8) / total, crossing / total
