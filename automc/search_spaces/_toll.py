"""Learns, during the run, what divergence from the original costs in score."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

# Standard deviations of the logarithms of the scale and the power before any trial, and of a trial about the curve.
_DOUBT, _TRIAL_NOISE = np.array([0.8, 0.12]), 0.12


@dataclass(frozen=True)
class ScoreDropModel:
    """points lost = scale × divergence ^ power"""

    scale: float = 14.0
    power: float = 1.15

    def __call__(self, divergence: float) -> float:
        return self.scale * divergence**self.power

    @classmethod
    def fit(cls, scored: Sequence[tuple[float, float, float]]) -> "ScoreDropModel":
        """From each trial's divergence, its drop, and the standard error of that drop."""
        if not scored:
            return cls()
        divergences, drops, errors = np.array(scored).T
        # A model that has lost most of its score can lose little more, which says nothing about small losses.
        noise = np.hypot(errors, _TRIAL_NOISE * drops * (1 + divergences))
        prior = np.array([cls.scale, cls.power])

        def misfit(guess: NDArray[np.float64]) -> NDArray[np.float64]:
            scale, power = prior * np.exp(guess)
            return np.concatenate([(scale * divergences**power - drops) / noise, guess / _DOUBT])

        return cls(*(prior * np.exp(least_squares(misfit, np.zeros(2), max_nfev=20).x)).tolist())
