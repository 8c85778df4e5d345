"""Learns, during the run, how much divergence training wins back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from automc.core import LEAST_DIVERGENCE

_WARM_UP_EXAMPLES = 2000
# The mean and standard deviation, before any trial, of each coefficient of `_features`. The last is held
# tightly: short fine-tunes make quick gains at first, which would promise too much for a long one.
_PRIOR, _DOUBT = np.array([-0.1, 0.95, 0.3]), np.array([0.25, 0.1, 0.025])


def _features(damage: float, examples: float) -> list[float]:
    return [1.0, np.log(max(damage, LEAST_DIVERGENCE)), -np.log1p(examples / _WARM_UP_EXAMPLES)]


@dataclass(frozen=True)
class RecoveryModel:
    """A power law: divergence after training, from divergence after repair and the number of examples."""

    coefficients: tuple[float, ...] = tuple(_PRIOR)

    def __call__(self, damage: float, examples: float) -> float:
        if examples == 0:
            return damage
        return float(np.exp(np.dot(self.coefficients, _features(damage, examples))))

    @classmethod
    def fit(cls, trained: Sequence[tuple[float, float, float]]) -> "RecoveryModel":
        """From each fine-tune's damage, examples and final divergence. The longest ones count most."""
        if not trained:
            return cls()
        _, examples, divergences = np.array(trained).T
        trust = (examples / examples.max()) ** 0.5 / 0.06
        features = np.array([_features(damage, count) for damage, count, _ in trained])
        rows = np.vstack([features * trust[:, None], np.diag(1 / _DOUBT)])
        wanted = np.concatenate([np.log(np.maximum(divergences, LEAST_DIVERGENCE)) * trust, _PRIOR / _DOUBT])
        scale, power, rate = np.linalg.lstsq(rows, wanted)[0].tolist()
        return cls((scale, max(power, 0.3), max(rate, 0.0)))
