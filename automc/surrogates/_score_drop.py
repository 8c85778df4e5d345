"""Learns, during the run, what divergence from the original costs in score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import least_squares

from automc.surrogates import _priors as priors


@dataclass(frozen=True)
class ScoreDropModel:
    """The power law points lost = scale × divergence ^ power."""

    scale: float = priors.DROP_SCALE
    power: float = priors.DROP_POWER
    deviations: tuple[float, float] = priors.DROP_SCALE_DEVIATION, priors.DROP_POWER_DEVIATION
    """Of their logarithms, before any trial."""

    def __call__(self, divergence: float) -> float:
        return self.scale * divergence**self.power

    @classmethod
    def of_agreement(cls) -> "ScoreDropModel":
        """The prior for a score that compares a model with the original, and not with labels."""
        deviations = priors.AGREEMENT_DROP_SCALE_DEVIATION, priors.AGREEMENT_DROP_POWER_DEVIATION
        return cls(priors.AGREEMENT_DROP_SCALE, priors.AGREEMENT_DROP_POWER, deviations)

    def fitted(self, scored: Sequence[tuple[float, float, float]]) -> "ScoreDropModel":
        """With this one as the prior, from each trial's divergence, its drop, and the standard error of that drop."""
        if not scored:
            return self
        divergences, drops, errors = np.array(scored).T
        # A model that has lost most of its score can lose little more, which says nothing about small losses.
        noise = np.hypot(errors, priors.DROP_NOISE * drops * (1 + divergences))
        prior, deviations = np.array([self.scale, self.power]), np.array(self.deviations)

        def residuals(logs: NDArray[np.float64]) -> NDArray[np.float64]:
            scale, power = prior * np.exp(logs)
            return np.concatenate([(scale * divergences**power - drops) / noise, logs / deviations])

        scale, power = (prior * np.exp(least_squares(residuals, np.zeros(2), max_nfev=20).x)).tolist()
        return replace(self, scale=scale, power=power)
