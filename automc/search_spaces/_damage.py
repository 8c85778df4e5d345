"""Predicts a point's divergence after repair, from the sensitivities and from the trials so far."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from automc.core import LEAST_DIVERGENCE, Point

# Standard deviations of logarithms: of a trial about the model, of a sensitivity, and of the power.
_TRIAL_NOISE, _KNOB_DOUBT, _POWER_DOUBT = 0.08, 0.35, 0.25
_MOST_TRIALS = 300


@dataclass(frozen=True)
class DivergenceModel:
    """divergence = scale × (sum of each knob's share) ^ power, since cuts compound."""

    shares: Mapping[str, Mapping[int, float]]
    scale: float = 1.0
    power: float = 1.0

    def __call__(self, point: Point) -> float:
        return self.scale * max(sum(self._row(point)), LEAST_DIVERGENCE) ** self.power

    def _row(self, point: Point) -> list[float]:
        return [shares.get(point.get(name, -1), 0.0) for name, shares in self.shares.items()]

    def fitted(self, trials: Sequence[tuple[Point, float]]) -> "DivergenceModel":
        """The most probable model given the trials' divergences, with this one as the prior."""
        trials = trials[-_MOST_TRIALS:]
        if not trials or not self.shares:
            return self
        rows = np.array([self._row(point) for point, _ in trials])
        observed = np.log([max(divergence, LEAST_DIVERGENCE) for _, divergence in trials])
        # Quantization alone leaves divergences so small that their ratios are noise.
        trust = 1 / (_TRIAL_NOISE + 0.003 / np.exp(observed))
        doubts = np.array([3.0, _POWER_DOUBT] + [_KNOB_DOUBT] * len(self.shares))

        def misfit(guess: NDArray[np.float64]) -> NDArray[np.float64]:
            totals = rows @ np.exp(guess[2:]) + LEAST_DIVERGENCE
            return np.concatenate([(guess[0] + np.exp(guess[1]) * np.log(totals) - observed) * trust, guess / doubts])

        def slopes(guess: NDArray[np.float64]) -> NDArray[np.float64]:
            parts, power = rows * np.exp(guess[2:]), np.exp(guess[1])
            totals = parts.sum(1, keepdims=True) + LEAST_DIVERGENCE
            fit = np.hstack([np.ones_like(totals), power * np.log(totals), power * parts / totals])
            return np.vstack([fit * trust[:, None], np.diag(1 / doubts)])

        scale, power, *weights = np.exp(least_squares(misfit, np.zeros(len(doubts)), slopes, max_nfev=15).x).tolist()
        shares = {
            name: {option: share * weight for option, share in options.items()}
            for (name, options), weight in zip(self.shares.items(), weights, strict=True)
        }
        return DivergenceModel(shares, scale, power)
