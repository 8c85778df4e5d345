"""The priors that one search starts from: those that ship, updated by the user's earlier searches."""

from collections.abc import Sequence
from dataclasses import dataclass

from automc.surrogates import _priors as priors
from automc.surrogates._evidence import Evidence
from automc.surrogates._gaussian import Gaussian
from automc.surrogates._laws import AGREEMENT_DROP, DROP, RECOVERY, Law, split_covariance

# These bound the time that starting takes.
_MOST_OTHER_MODELS, _MOST_SEARCHES_OF_A_MODEL = 8, 3


@dataclass(frozen=True)
class SearchPriors:
    """The priors of a search's recovery and score-drop models. The defaults are the hand-set ones."""

    recovery: Gaussian = Gaussian.independent(priors.RECOVERY.values())  # noqa: RUF009
    drop: Gaussian = Gaussian.independent(priors.DROP.values())  # noqa: RUF009

    @classmethod
    def of(cls, search: Evidence, earlier: Sequence[Evidence] = ()) -> "SearchPriors":
        """The priors of a search that has no observations yet. The latest of the `earlier` ones come first."""
        usable = [each for each in earlier if each.is_usable and each.regime == search.regime]
        drop = DROP if search.labelled else AGREEMENT_DROP
        return cls(_updated(RECOVERY, search, usable), _updated(drop, search, usable))


def _updated(law: Law, search: Evidence, earlier: Sequence[Evidence]) -> Gaussian:
    """A law's prior, updated by earlier searches.

    Other models move only the mean across models. The same model's searches also narrow the prior.
    """
    by_model: dict[str, list[Evidence]] = {}
    for each in filter(law.observations, earlier):
        by_model.setdefault(each.model, []).append(each)
    prior, own = law.prior(search.regime), by_model.pop(search.model, [])
    between_searches, between_models = split_covariance(prior.covariance)

    others = [
        law.likelihood(searches[:_MOST_SEARCHES_OF_A_MODEL], prior).marginal(between_models)
        for searches in list(by_model.values())[:_MOST_OTHER_MODELS]
    ]
    mean = Gaussian(prior.mean, prior.covariance / priors.MODELS_IN_A_PRIOR).given(others).mean
    if not own:
        return Gaussian(mean, prior.covariance)
    of_the_model = Gaussian(mean, between_models).given([law.likelihood(own[:_MOST_SEARCHES_OF_A_MODEL], prior)])
    return Gaussian(of_the_model.mean, of_the_model.covariance + between_searches)
