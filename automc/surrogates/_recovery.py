"""Learns, during the run, how much divergence training wins back."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from math import exp, log, log1p
from typing import NamedTuple

import numpy as np

from automc.core import LEAST_DIVERGENCE
from automc.surrogates import _priors as priors
from automc.surrogates._gaussian import Gaussian, Likelihood

_LEAST_POWER = 0.3


class FineTune(NamedTuple):
    """What the outcome of a fine-tune is predicted from."""

    divergence: float
    """Before training."""
    examples: float
    share_of_settings: float = 0.0

    def features(self) -> list[float]:
        trained = log1p(self.examples / priors.RECOVERY_WARM_UP_EXAMPLES)
        before, share = log(max(self.divergence, LEAST_DIVERGENCE)), self.share_of_settings
        return [1.0, before, -trained * (1 - share), share, -trained * share]


@dataclass(frozen=True)
class RecoveryModel:
    """A power law for the divergence after training, in the divergence before it and the number of examples."""

    log_scale: float
    power: float
    rate: float
    of_settings: float
    rate_of_settings: float

    def __call__(self, fine_tune: FineTune) -> float:
        if fine_tune.examples == 0:
            return fine_tune.divergence
        return exp(np.dot(astuple(self), fine_tune.features()))

    def persistence(self, share_of_settings: float, examples: float) -> float:
        """The divergence of cuts that leaves as much after training as a unit of such a mixture's."""
        trained = log1p(examples / priors.RECOVERY_WARM_UP_EXAMPLES)
        return exp(share_of_settings * (self.of_settings + (self.rate - self.rate_of_settings) * trained) / self.power)

    @classmethod
    def fit(cls, trained: Sequence[tuple[FineTune, float]], prior: Gaussian) -> "RecoveryModel":
        """A Bayesian linear regression on each fine-tune's final divergence."""
        posterior = prior.given([cls.likelihood(trained, prior)]) if trained else prior
        log_scale, power, rate, of_settings, rate_of_settings = posterior.mean.tolist()
        return cls(log_scale, max(power, _LEAST_POWER), max(rate, 0.0), of_settings, max(rate_of_settings, 0.0))

    @staticmethod
    def likelihood(trained: Sequence[tuple[FineTune, float]], prior: Gaussian) -> Likelihood:
        """The longest fine-tunes count most. The law is linear, so the prior plays no part."""
        examples = np.array([fine_tune.examples for fine_tune, _ in trained])
        weights = (examples / examples.max()) ** 0.5 / priors.RECOVERY_NOISE
        features = np.array([fine_tune.features() for fine_tune, _ in trained])
        observed = np.log([max(divergence, LEAST_DIVERGENCE) for _, divergence in trained])
        return Likelihood.of_regression(features * weights[:, None], observed * weights)
