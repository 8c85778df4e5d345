"""The laws whose priors are learned across searches, and the priors that ship for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from typing import Any, Literal

from automc.core import from_json
from automc.surrogates import _priors as priors
from automc.surrogates._evidence import Evidence, Regime
from automc.surrogates._gaussian import Array, Gaussian, Likelihood
from automc.surrogates._recovery import RecoveryModel
from automc.surrogates._score_drop import ScoreDropModel

FITTED_PRIORS = "fitted_priors.json"
HAND_SET = "hand_set"


@dataclass(frozen=True)
class Law:
    """A surrogate whose parameters differ from model to model, about a mean that many searches can show."""

    name: str
    model: type[RecoveryModel] | type[ScoreDropModel]
    hand_set: dict[str, priors.Normal]
    observations: Callable[[Evidence], Sequence[Any]]

    def likelihood(self, searches: Sequence[Evidence], prior: Gaussian) -> Likelihood:
        """The likelihood of one model's parameters, from its searches, each of which has goals and luck of its own."""
        return pooled_over_searches(self.search_likelihoods(searches, prior), prior.covariance)

    def search_likelihoods(self, searches: Sequence[Evidence], prior: Gaussian) -> list[Likelihood]:
        """The likelihood of each search's own parameters."""
        return [self.model.likelihood(self.observations(search), prior) for search in searches]

    def prior(self, regime: Regime) -> Gaussian:
        """The fitted one, or the hand-set one where none was better."""
        fit = shipped_priors().laws.get(self.name, {}).get(regime)
        if fit is None or fit.source == HAND_SET:
            return Gaussian.independent(self.hand_set.values())
        return Gaussian.independent(fit.prior.values())


def split_covariance(covariance: Array) -> tuple[Array, Array]:
    """A prior's covariance as its two parts: between the searches of one model, and between models."""
    between_searches = priors.SEARCH_SHARE_OF_THE_VARIANCE * covariance
    return between_searches, covariance - between_searches


def pooled_over_searches(searches: Sequence[Likelihood], covariance: Array) -> Likelihood:
    """The likelihood of a model's parameters, with each search's own integrated out. `covariance` is the prior's."""
    between_searches, _ = split_covariance(covariance)
    return Likelihood.joint([search.marginal(between_searches) for search in searches])


RECOVERY = Law("recovery", RecoveryModel, priors.RECOVERY, lambda search: search.fine_tunes)
DROP = Law("score_drop", ScoreDropModel, priors.DROP, lambda search: search.drops if search.labelled else ())
AGREEMENT_DROP = Law(
    "agreement_drop", ScoreDropModel, priors.AGREEMENT_DROP, lambda search: () if search.labelled else search.drops
)


@dataclass(frozen=True)
class ForecastError:
    """The root-mean-square error of a law's forecasts for one model, in logarithms."""

    before_any_trial: float
    during_the_search: float
    """Each forecast knows the search's earlier trials."""


@dataclass(frozen=True)
class RegimeFit:
    """One law's prior in one regime, with the evidence for it."""

    source: str
    """`hand_set`, or the models that it was fitted to: `same_regime` or `all_models`."""
    prior: dict[str, priors.Normal]
    left_out_errors: dict[str, dict[str, ForecastError]]
    """By source, and then by the model that was left out of the fit."""


@dataclass(frozen=True)
class FittedPriors:
    """`fitted_priors.json`, which `experiments/fit_priors.py` writes."""

    format: Literal[1] = 1
    laws: dict[str, dict[Regime, RegimeFit]] = field(default_factory=dict)


@cache
def shipped_priors() -> FittedPriors:
    return from_json(FittedPriors, files(__package__).joinpath(FITTED_PRIORS).read_bytes(), FITTED_PRIORS)
