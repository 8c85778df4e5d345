"""Carries what a search learns over to later ones."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256

from automc.core import to_json
from automc.engine.planning import ModelProfile, Surrogate, TimeBudget
from automc.store import EVIDENCE, LearnedCache, RunFolder
from automc.surrogates import Evidence, SearchPriors


class Learning:
    """Takes a search's priors from the earlier searches in the cache, and adds its own evidence at its end."""

    def __init__(self, folder: RunFolder, key: Sequence[str], params: int, train_examples: int, labelled: bool) -> None:
        """`key` names the model, its data and its metric."""
        self._folder = folder
        self._search = Evidence(sha256(repr(key).encode()).hexdigest(), params, train_examples, labelled)

    def priors(self) -> SearchPriors:
        return SearchPriors.of(self._search, LearnedCache().read(Evidence, without=self._folder.search_id()))

    def save(self, profile: ModelProfile, budget: TimeBudget) -> None:
        history = budget.history
        # A model that trains on labels alone follows neither law.
        if not history.distils:
            return
        fine_tunes = Surrogate(profile, budget.size, history).fine_tunes
        evidence = replace(self._search, fine_tunes=tuple(fine_tunes), drops=tuple(history.drops()))
        self._folder.write_text(EVIDENCE, to_json(evidence).decode())
        LearnedCache().write(self._folder.search_id(), evidence)
