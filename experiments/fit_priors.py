#!/usr/bin/env python3
"""Fits the surrogates' priors to finished searches, and writes them into the package.

    fit_priors.py RUN_FOLDER ... [--out automc/surrogates/fitted_priors.json]

The model is hierarchical: a law's parameters vary between searches of a model, and between models about a mean. That
mean and that spread are the prior, and both are shrunk towards the hand-set values. Each model is then left out in
turn, and its trials are forecast from the others' prior. A fit ships only where it beats the hand-set prior there.

The file is replaced, so give every folder that is to count. Prints the errors.
"""

import argparse
from collections.abc import Sequence
from dataclasses import astuple
from math import log, log1p
from pathlib import Path
from statistics import fmean
from typing import Any, get_args

import numpy as np
from scipy.optimize import minimize

from automc.core import LEAST_DIVERGENCE, InputError, from_json, to_json
from automc.store import EVIDENCE, RunFolder
from automc.surrogates import Evidence, _laws, priors
from automc.surrogates._evidence import Regime
from automc.surrogates._gaussian import Array, Gaussian, Likelihood
from automc.surrogates._laws import (
    AGREEMENT_DROP,
    DROP,
    HAND_SET,
    RECOVERY,
    FittedPriors,
    ForecastError,
    Law,
    RegimeFit,
    pooled_over_searches,
    split_covariance,
)

Models = dict[str, list[Evidence]]
"""Each model's searches, by its name."""

# How far the mean across models may lie from the hand-set one, in hand-set deviations.
MEAN_DEVIATION = 2.0
# The deviation of the logarithm of the spread between models, about the hand-set deviation.
SPREAD_DEVIATION = 0.5
# With fewer, a lower error on the models that were left out would be chance.
FEWEST_MODELS = 3
# A search that got little further than plain int8 must not count as one of those.
FEWEST_TRIALS = 3
# No search chooses a model that loses more, so it does not matter how much more.
MOST_POINTS = 10.0


def fit_prior(law: Law, models: Sequence[Sequence[Evidence]]) -> Gaussian:
    """Empirical Bayes: the maximum a posteriori spread, with the mean integrated out, and then the posterior mean."""
    hand_set = Gaussian.independent(law.hand_set.values())
    if not models:
        return hand_set
    of_the_mean = Gaussian(hand_set.mean, MEAN_DEVIATION**2 * hand_set.covariance)
    observed = [law.search_likelihoods(searches, hand_set) for searches in models]

    def covariance(log_spreads: Array) -> Array:
        return hand_set.covariance * np.exp(2 * log_spreads)

    def likelihoods(log_spreads: Array) -> list[Likelihood]:
        total = covariance(log_spreads)
        _, between_models = split_covariance(total)
        return [pooled_over_searches(searches, total).marginal(between_models) for searches in observed]

    def loss(log_spreads: Array) -> float:
        evidence = Likelihood.joint(likelihoods(log_spreads)).marginal(of_the_mean.covariance).log_at(hand_set.mean)
        return float(log_spreads @ log_spreads) / SPREAD_DEVIATION**2 / 2 - evidence

    count = len(hand_set.mean)
    log_spreads = minimize(loss, np.zeros(count), bounds=[(-3, 3)] * count, options={"eps": 1e-5, "ftol": 1e-6}).x
    return Gaussian(of_the_mean.given(likelihoods(log_spreads)).mean, covariance(log_spreads))


def forecast_error(law: Law, prior: Gaussian, searches: Sequence[Evidence]) -> ForecastError:
    """Replays one model's searches from this prior."""
    at_first, during, weights = [], [], []
    for observations in map(law.observations, searches):
        for at, observation in enumerate(observations):
            at_first.append(_error(law, law.model.fit([], prior), observation))
            during.append(_error(law, law.model.fit(observations[:at], prior), observation))
            # It is the long fine-tunes that a search must get right.
            weights.append(observation[0].examples if law is RECOVERY else 1.0)
    return ForecastError(*(round(fmean(np.square(errors), weights) ** 0.5, 4) for errors in (at_first, during)))


def _error(law: Law, model: Any, observation: Any) -> float:
    """In the logarithm of the divergence, or of one more than the points lost."""
    forecast, outcome = model(observation[0]), observation[1]
    if law is RECOVERY:
        return log(forecast / max(outcome, LEAST_DIVERGENCE))
    return log1p(min(forecast, MOST_POINTS)) - log1p(min(max(outcome, 0.0), MOST_POINTS))


def fit_regime(law: Law, own: Models, every: Models) -> RegimeFit:
    """The prior for the regime of the `own` models, from the source that forecasts them best when they are left out."""
    sources = {HAND_SET: {}, "same_regime": own}
    if every != own:
        sources["all_models"] = every
    errors = {
        source: {
            name: forecast_error(law, fit_prior(law, [models[other] for other in models if other != name]), searches)
            for name, searches in own.items()
        }
        for source, models in sources.items()
    }
    means = {source: _mean(by_model) for source, by_model in errors.items()}
    best = HAND_SET
    if len(own) >= FEWEST_MODELS:
        no_worse = [source for source in sources if (means[source] <= means[HAND_SET]).all()]
        best = min(no_worse, key=lambda source: means[source].sum())
    prior = fit_prior(law, list(sources[best].values()))
    normals = map(priors.Normal, prior.mean.round(4).tolist(), prior.deviations.round(4).tolist())
    return RegimeFit(best, dict(zip(law.hand_set, normals, strict=True)), errors)


def _mean(errors: dict[str, ForecastError]) -> Array:
    return np.mean([astuple(error) for error in errors.values()], 0)


def fit_priors(models: Models) -> FittedPriors:
    laws: dict[str, dict[Regime, RegimeFit]] = {}
    for law in (RECOVERY, DROP, AGREEMENT_DROP):
        for regime in get_args(Regime):
            if own := _informing(law, models, [regime]):
                laws.setdefault(law.name, {})[regime] = fit_regime(law, own, _informing(law, models, get_args(Regime)))
    return FittedPriors(laws=laws)


def _informing(law: Law, models: Models, regimes: Sequence[Regime]) -> Models:
    found = {
        name: [search for search in searches if search.regime in regimes and law.observations(search)]
        for name, searches in models.items()
    }
    return {name: searches for name, searches in found.items() if searches}


def evidence_of(folder: RunFolder) -> Evidence:
    path = folder.path / EVIDENCE
    if not path.is_file():
        raise InputError(f"it has no {EVIDENCE}, which a search that distils has written since release 0.4.0")
    evidence = from_json(Evidence, path.read_bytes(), path)
    if not evidence.is_usable:
        raise InputError("its evidence holds impossible numbers")
    return evidence


def read_models(paths: Sequence[Path]) -> Models:
    """Searches of one architecture are left out together, under the name of the first one's folder."""
    names: dict[tuple[str, ...], str] = {}
    models: Models = {}
    for path in paths:
        folder = RunFolder(path)
        try:
            evidence = evidence_of(folder)
        except InputError as error:
            print(f"Skipped {path}: {error}")
            continue
        if len(evidence.drops) < FEWEST_TRIALS:
            print(f"Skipped {path}: it scored too few trials")
            continue
        identity = folder.identity() or {}
        # A model that was passed from Python has no source.
        has_source = identity.get("model.source", "None") != "None"
        key = (identity["model.source"], identity.get("model.args", "")) if has_source else (evidence.model,)
        if key not in names:
            names[key] = f"{path.name}-{len(names)}" if path.name in models else path.name
        models.setdefault(names[key], []).append(evidence)
    return models


def print_errors(fitted: FittedPriors) -> None:
    for law, regimes in fitted.laws.items():
        for regime, fit in regimes.items():
            errors = fit.left_out_errors
            rows = {name: [astuple(own[name]) for own in errors.values()] for name in errors[HAND_SET]}
            rows["Mean"] = [_mean(own) for own in errors.values()]
            print(f"\n{law}, {regime}: {fit.source} ships. Errors before any trial / during the search:\n")
            print(f"| Left out | {' | '.join(errors)} |\n|---|{'---|' * len(errors)}")
            for name, cells in rows.items():
                print(f"| {name} | {' | '.join(f'{first:.2f} / {later:.2f}' for first, later in cells)} |")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+", metavar="RUN_FOLDER")
    parser.add_argument("--out", type=Path, default=Path(_laws.__file__).with_name(_laws.FITTED_PRIORS))
    arguments = parser.parse_args(argv)
    if not (models := read_models(arguments.folders)):
        raise SystemExit("None of these folders holds a search to learn from.")
    fitted = fit_priors(models)
    arguments.out.write_bytes(to_json(fitted, indent=1) + b"\n")
    print_errors(fitted)


if __name__ == "__main__":
    main()
