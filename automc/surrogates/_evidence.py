"""What one search showed of the laws that other searches share."""

from dataclasses import dataclass
from typing import Literal

from automc.surrogates import _priors as priors
from automc.surrogates._recovery import FineTune
from automc.surrogates._score_drop import Drop

Regime = Literal["ample_data", "scarce_data"]
"""Whether the training data could teach the model again what a cut takes from it."""

_LARGEST_VALUE = 1e12


def regime_of(params: int, train_examples: int) -> Regime:
    if params >= max(priors.LARGE_MODEL_PARAMS, priors.PARAMS_FOR_AN_EXAMPLE * train_examples):
        return "scarce_data"
    return "ample_data"


@dataclass(frozen=True)
class Evidence:
    """The observations that a search's recovery and score-drop models were fitted to, in the order of its trials."""

    model: str
    """A digest of the model, its data and its metric."""
    params: int
    train_examples: int
    labelled: bool
    fine_tunes: tuple[tuple[FineTune, float], ...] = ()
    """Each with the divergence that it ended at."""
    drops: tuple[Drop, ...] = ()
    format: Literal[1] = 1

    @property
    def regime(self) -> Regime:
        return regime_of(self.params, self.train_examples)

    @property
    def is_usable(self) -> bool:
        """Whether every number is one that a fit can take. A file may hold any."""
        amounts = [value for fine_tune, after in self.fine_tunes for value in (*fine_tune, after)]
        amounts += [value for drop in self.drops for value in (drop.divergence, abs(drop.points), drop.error)]
        return (
            all(0 <= value < _LARGEST_VALUE for value in amounts)
            and all(fine_tune.examples > 0 and fine_tune.share_of_settings <= 1 for fine_tune, _ in self.fine_tunes)
            and all(drop.error > 1 / _LARGEST_VALUE for drop in self.drops)
        )
