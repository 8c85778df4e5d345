"""Learns, from the files that trials have timed, what the latency table cannot see.

The table times layers one by one. In a whole file, a width or a precision also decides which layout the runtime uses
between them, and so what pooling, joining and reordering cost.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np
from numpy.typing import NDArray

from automc.core import Point
from automc.search_spaces._menu import Architecture, CompressionSpace

# Standard deviations before any trial: of the table's scale, of each width's saving, and of mixing precisions.
_SCALE_DOUBT, _SAVING_DOUBT, _MIXING_DOUBT = 0.1, 0.3, 1.0
_TIMING_NOISE = 0.03
_REWEIGHTINGS = 3
_LEAST_SHARE = 0.5
"""Of the table's prediction, however far a point is from those that were timed."""


class Correction:
    """A Bayesian linear regression of the table's errors."""

    def __init__(self, menu: CompressionSpace, table: Callable[[Architecture], float]) -> None:
        self._menu, self._table = menu, table
        reference = min(menu.fullest(), menu.fullest(int8=True), key=lambda point: table(menu.shape(point)))
        whole = table(menu.shape(reference))
        self._savings = {
            knob.name: {option: whole - table(menu.shape(reference | {knob.name: option})) for option in knob.options}
            for knob in menu.knobs
            if knob.kind == "width"
        }
        self._positions = {name: prod(layer.positions) for name, layer in menu.structure.layers.items()}

    def fit(self, timed: Sequence[tuple[Point, float]]) -> Callable[[Point, Architecture], float]:
        """From points and their measured milliseconds, a function that predicts those of any point."""
        shapes = [self._menu.shape(point) for point, _ in timed]
        measured, predicted = np.array([ms for _, ms in timed]), np.array([self._table(shape) for shape in shapes])
        rows = zip(timed, shapes, predicted, strict=True)
        terms = np.array([self._terms(point, shape, ms) for (point, _), shape, ms in rows])
        variances = usual = (_TIMING_NOISE * measured) ** 2
        for _ in range(_REWEIGHTINGS):
            weights = terms.T @ np.linalg.solve(terms @ terms.T + np.diag(variances), measured - predicted)
            # A file that was timed at a busy moment fits badly, and so counts for less.
            variances = usual + (measured - predicted - terms @ weights) ** 2

        def predict(point: Point, shape: Architecture) -> float:
            ms = self._table(shape)
            return max(ms + float(self._terms(point, shape, ms) @ weights), _LEAST_SHARE * ms)

        return predict

    def _terms(self, point: Point, shape: Architecture, ms: float) -> NDArray[np.float64]:
        savings = (_SAVING_DOUBT * options.get(point.get(name, -1), 0.0) for name, options in self._savings.items())
        return np.array([_SCALE_DOUBT * ms, *(_MIXING_DOUBT * ms * share for share in self._mixing(shape)), *savings])

    def _mixing(self, shape: Architecture) -> tuple[float, float]:
        """The shares of all activations that are in the rarer precision, and that cross to the other."""
        if len(shape.int8) in (0, len(shape.widths)):
            return 0.0, 0.0
        total = in_int8 = crossing = 0
        for name, (_, outputs) in shape.widths.items():
            volume, int8 = outputs * self._positions[name], name in shape.int8
            readers = (other for other in self._menu.structure.layers[name].feeds if other in shape.widths)
            total += volume
            in_int8 += volume * int8
            crossing += volume * any((other in shape.int8) != int8 for other in readers)
        return min(in_int8, total - in_int8) / total, crossing / total
