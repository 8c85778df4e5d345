"""Spaces and studies in Optuna's terms."""

from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from automc.controllers._coordinates import Dimension
from automc.core import Choice


def distributions(dimensions: Sequence[Dimension]) -> dict[str, BaseDistribution]:
    return {dimension.name: _distribution(dimension) for dimension in dimensions}


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        count = len(dimension.options)
        return IntDistribution(0, count - 1) if dimension.ordered else CategoricalDistribution(range(count))
    if dimension.integer:
        return IntDistribution(int(dimension.low), int(dimension.high), log=dimension.log)
    return FloatDistribution(dimension.low, dimension.high, log=dimension.log)


def create_study(sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    """An in-memory study, without the line that Optuna would print over the progress display."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    optuna.logging.set_verbosity(verbosity)
    return study
