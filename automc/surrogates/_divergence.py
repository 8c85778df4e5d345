"""Predicts a point's divergence before training, from the sensitivities and from the trials so far."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from automc.core import LEAST_DIVERGENCE, Point
from automc.search_spaces import Prices
from automc.surrogates import _priors as priors

_MOST_TRIALS = 300


@dataclass(frozen=True)
class DivergenceModel:
    """The model divergence = scale × (the sum of each choice's sensitivity) ^ power, since cuts compound."""

    sensitivities: Prices
    scale: float = 1.0
    power: float = 1.0
    settings: frozenset[str] = frozenset()
    """The choices that concern the whole model."""

    def __call__(self, point: Point) -> float:
        return self.scale * max(sum(self._row(point)), LEAST_DIVERGENCE) ** self.power

    def share_of_settings(self, point: Point) -> float:
        """How much of the point's summed sensitivity is theirs."""
        theirs = sum(self.sensitivities[name].get(point.get(name, -1), 0.0) for name in self.settings)
        return theirs / sum(self._row(point)) if theirs else 0.0

    def with_total_at_most(self, options: Point, total: float) -> "DivergenceModel":
        """The model with these options' sensitivities scaled down alike, if they add up to more than `total`."""
        present = sum(self._row(options))
        if present <= total:
            return self
        sensitivities = {
            name: {
                option: value * total / present if option == options.get(name) else value
                for option, value in values.items()
            }
            for name, values in self.sensitivities.items()
        }
        return replace(self, sensitivities=sensitivities)

    def _row(self, point: Point) -> list[float]:
        return [options.get(point.get(name, -1), 0.0) for name, options in self.sensitivities.items()]

    def fitted(self, trials: Sequence[tuple[Point, float]]) -> "DivergenceModel":
        """The maximum a posteriori model given the trials' divergences, with this one as the prior."""
        trials = trials[-_MOST_TRIALS:]
        if not trials or not self.sensitivities:
            return self
        rows = np.array([self._row(point) for point, _ in trials])
        observed = np.log([max(divergence, LEAST_DIVERGENCE) for _, divergence in trials])
        weights = 1 / (priors.DIVERGENCE_NOISE + priors.DIVERGENCE_NOISE_FLOOR / np.exp(observed))
        of_choices = [
            priors.SETTING_WEIGHT_DEVIATION if name in self.settings else priors.LAYER_WEIGHT_DEVIATION
            for name in self.sensitivities
        ]
        deviations = np.array([priors.DIVERGENCE_SCALE_DEVIATION, priors.DIVERGENCE_POWER_DEVIATION, *of_choices])

        def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
            totals = rows @ np.exp(logs[2:]) + LEAST_DIVERGENCE
            predicted = logs[0] + np.exp(logs[1]) * np.log(totals)
            return np.concatenate([(predicted - observed) * weights, logs / deviations])

        def jacobian(logs: NDArray[np.float64]) -> NDArray[np.float64]:
            parts, power = rows * np.exp(logs[2:]), np.exp(logs[1])
            totals = parts.sum(1, keepdims=True) + LEAST_DIVERGENCE
            slopes = np.hstack([np.ones_like(totals), power * np.log(totals), power * parts / totals])
            return np.vstack([slopes * weights[:, None], np.diag(1 / deviations)])

        solution = least_squares(residuals, np.zeros(len(deviations)), jacobian, max_nfev=15)
        scale, power, *factors = np.exp(solution.x).tolist()
        sensitivities = {
            name: {option: sensitivity * factor for option, sensitivity in options.items()}
            for (name, options), factor in zip(self.sensitivities.items(), factors, strict=True)
        }
        return replace(self, sensitivities=sensitivities, scale=scale, power=power)
