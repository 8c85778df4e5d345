"""Learns, during the run, what divergence from the original costs in score."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import OptimizeResult, least_squares

from automc.surrogates import _priors as priors
from automc.surrogates._gaussian import Array, Gaussian, Likelihood


class Drop(NamedTuple):
    """The score that one trial lost."""

    divergence: float
    points: float
    error: float
    """The standard error of the points."""


@dataclass(frozen=True)
class ScoreDropModel:
    """The power law points lost = scale × divergence ^ power. A prior is of the logarithms of the two."""

    scale: float
    power: float

    def __call__(self, divergence: float) -> float:
        return self.scale * divergence**self.power

    @classmethod
    def fit(cls, drops: Sequence[Drop], prior: Gaussian) -> "ScoreDropModel":
        """The maximum a posteriori model."""
        logs = prior.mean + _solve(drops, prior).x if drops else prior.mean
        return cls(*np.exp(logs).tolist())

    @staticmethod
    def likelihood(drops: Sequence[Drop], prior: Gaussian) -> Likelihood:
        """Laplace's approximation: the law is made linear about its maximum a posteriori."""
        solution = _solve(drops, prior)
        slopes, residuals = solution.jac[: len(drops)], solution.fun[: len(drops)]
        return Likelihood.of_regression(slopes, slopes @ (prior.mean + solution.x) - residuals)


def _solve(drops: Sequence[Drop], prior: Gaussian) -> OptimizeResult:
    """For the difference from the prior's mean."""
    divergences, points, errors = np.array(drops).T
    # A model that has lost most of its score can lose little more, which says nothing about small losses.
    noise = np.hypot(errors, priors.DROP_NOISE * points * (1 + divergences))
    whitening = prior.whitening()

    def residuals(difference: Array) -> Array:
        scale, power = np.exp(prior.mean + difference)
        return np.concatenate([(scale * divergences**power - points) / noise, whitening @ difference])

    return least_squares(residuals, np.zeros(2), max_nfev=20)
