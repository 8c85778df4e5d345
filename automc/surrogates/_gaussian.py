"""Gaussian priors and likelihoods of a law's parameters, from which the hierarchical models are built."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class Likelihood:
    """A likelihood in information form: log L(θ) = constant + shift · θ − θ · precision · θ / 2."""

    precision: Array
    shift: Array
    constant: float = 0.0

    @classmethod
    def of_regression(cls, rows: Array, values: Array) -> "Likelihood":
        """The likelihood of θ, where values = rows · θ + noise of deviation 1."""
        return cls(rows.T @ rows, rows.T @ values, -float(values @ values) / 2)

    @classmethod
    def joint(cls, parts: Sequence["Likelihood"]) -> "Likelihood":
        """The joint likelihood of one or more independent sets of observations."""
        precision, shift = np.sum([each.precision for each in parts], 0), np.sum([each.shift for each in parts], 0)
        return cls(precision, shift, sum(each.constant for each in parts))

    def marginal(self, covariance: Array) -> "Likelihood":
        """The likelihood of a mean, about which these parameters were drawn with this covariance."""
        widened = np.eye(len(self.shift)) + self.precision @ covariance
        shift = np.linalg.solve(widened, self.shift)
        constant = self.constant + (self.shift @ covariance @ shift - np.linalg.slogdet(widened)[1]) / 2
        return Likelihood(np.linalg.solve(widened, self.precision), shift, float(constant))

    def log_at(self, parameters: Array) -> float:
        return float(self.constant + self.shift @ parameters - parameters @ self.precision @ parameters / 2)


@dataclass(frozen=True, eq=False)
class Gaussian:
    """A multivariate normal distribution."""

    mean: Array
    covariance: Array

    @classmethod
    def independent(cls, normals: Iterable[tuple[float, float]]) -> "Gaussian":
        """A Gaussian of independent parameters, from each one's mean and standard deviation."""
        means, deviations = np.array(list(normals)).T
        return cls(means, np.diag(deviations**2))

    @property
    def deviations(self) -> Array:
        return np.sqrt(np.diag(self.covariance))

    def whitening(self) -> Array:
        """The matrix that turns a difference from the mean into independent errors of deviation 1."""
        return np.linalg.inv(np.linalg.cholesky(self.covariance))

    def given(self, likelihoods: Sequence[Likelihood]) -> "Gaussian":
        """The posterior."""
        if not likelihoods:
            return self
        observed, own = Likelihood.joint(likelihoods), np.linalg.inv(self.covariance)
        covariance = np.linalg.inv(own + observed.precision)
        return Gaussian(covariance @ (own @ self.mean + observed.shift), covariance)
