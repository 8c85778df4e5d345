"""Predicts how well a fine-tune does from its hyperparameters."""

from collections.abc import Sequence
from math import log

import numpy as np

from automc.config import default_of
from automc.core import Choice, Point, Range

# All are in the logarithm of the divergence, against the logarithm of a hyperparameter over its default. They are
# round figures: a default is taken to be near the bottom of a bowl, and wrong by a factor of about two.
_CURVATURE, _CURVATURE_DEVIATION = 0.05, 0.05
_SLOPE_DEVIATION, _LOCAL_DEVIATION, _NOISE = 0.1, 0.04, 0.04
# A fine-tune that is this much worse than the best has diverged, and how far says nothing of the bowl.
_DIVERGED = 0.8


class TrainingModel:
    """A Gaussian process with a quadratic trend, so that a few noisy fine-tunes move the defaults only a little."""

    def __init__(self, dimensions: Sequence[Choice | Range], losses: Sequence[tuple[Point, float]]) -> None:
        """`losses` are logarithms, and infinite for a fine-tune that failed. One at least must be finite."""
        self._dimensions = dimensions
        self._seen = self._offsets([point for point, _ in losses])
        observed = np.array([loss for _, loss in losses])
        observed = np.minimum(observed - observed.min(), _DIVERGED)
        self._inverse = np.linalg.inv(_kernel(self._seen, self._seen) + _NOISE**2 * np.eye(len(losses)))
        self._weights = self._inverse @ (observed - _CURVATURE * (self._seen**2).sum(1))

    def __call__(self, points: Sequence[Point]) -> tuple[np.ndarray, np.ndarray]:
        """Each point's predicted loss, up to a constant, and the deviation of that."""
        offsets = self._offsets(points)
        between = _kernel(offsets, self._seen)
        variances = np.diag(_kernel(offsets, offsets)) - (between @ self._inverse * between).sum(1)
        return _CURVATURE * (offsets**2).sum(1) + between @ self._weights, np.sqrt(np.maximum(variances, 0))

    def _offsets(self, points: Sequence[Point]) -> np.ndarray:
        return np.array([[x for each in self._dimensions for x in _offset(each, point)] for point in points])


def _offset(dimension: Choice | Range, point: Point) -> list[float]:
    value, default = point[dimension.name], default_of(dimension)
    if isinstance(dimension, Choice):
        return [float(value == option != default) for option in dimension.options]
    return [log(value / default) if dimension.log else 2 * (value - default) / (dimension.high - dimension.low)]


def _kernel(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    distances = ((rows[:, None] - columns) ** 2).sum(2)
    trend = 1 + _SLOPE_DEVIATION**2 * rows @ columns.T + _CURVATURE_DEVIATION**2 * rows**2 @ columns.T**2
    return trend + _LOCAL_DEVIATION**2 * np.exp(-distances / 2)
