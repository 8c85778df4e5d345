"""Learns, during the run, what divergence from the original costs in score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares, leastsq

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
        logs = prior.mean
        if drops:
            # This is refitted after every trial, and `least_squares` takes several times as long.
            logs = logs + leastsq(_residuals(drops, prior), np.zeros(2), full_output=True, factor=1.0)[0]
        return cls(*np.exp(logs).tolist())

    @staticmethod
    def likelihood(drops: Sequence[Drop], prior: Gaussian) -> Likelihood:
        """Laplace's approximation: the law is made linear about its maximum a posteriori."""
        solution = least_squares(_residuals(drops, prior), np.zeros(2), max_nfev=20)
        slopes, residuals = solution.jac[: len(drops)], solution.fun[: len(drops)]
        return Likelihood.of_regression(slopes, slopes @ (prior.mean + solution.x) - residuals)


def _residuals(drops: Sequence[Drop], prior: Gaussian) -> Callable[[Array], Array]:
    """The fit's whitened residuals, as a function of the difference from the prior's mean."""
    divergences, points, errors = np.array(drops).T
    # A model that has lost most of its score can lose little more, which says nothing about small losses.
    noise = np.hypot(errors, priors.DROP_NOISE * points * (1 + divergences))
    whitening = prior.whitening()

    def residuals(difference: Array) -> Array:
        scale, power = np.exp(prior.mean + difference)
        return np.concatenate([(scale * divergences**power - points) / noise, whitening @ difference])

    return residuals
