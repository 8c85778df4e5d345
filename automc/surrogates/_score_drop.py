"""Learns, during the run, what divergence from the original costs in score."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from automc.surrogates import _priors as priors


@dataclass(frozen=True)
class ScoreDropModel:
    """The power law points lost = scale × divergence ^ power."""

    scale: float = priors.DROP_SCALE
    power: float = priors.DROP_POWER

    def __call__(self, divergence: float) -> float:
        return self.scale * divergence**self.power

    @classmethod
    def fit(cls, scored: Sequence[tuple[float, float, float]]) -> "ScoreDropModel":
        """From each trial's divergence, its drop, and the standard error of that drop."""
        if not scored:
            return cls()
        divergences, drops, errors = np.array(scored).T
        # A model that has lost most of its score can lose little more, which says nothing about small losses.
        noise = np.hypot(errors, priors.DROP_NOISE * drops * (1 + divergences))
        prior = np.array([cls.scale, cls.power])
        deviations = np.array([priors.DROP_SCALE_DEVIATION, priors.DROP_POWER_DEVIATION])

        def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
            scale, power = prior * np.exp(logs)
            return np.concatenate([(scale * divergences**power - drops) / noise, logs / deviations])

        return cls(*(prior * np.exp(least_squares(residuals, np.zeros(2), max_nfev=20).x)).tolist())
