"""The hyperparameters that a search varies."""

from automc.config import default_of
from automc.core import Choice, Point, Range
from automc.engine.trial._workload import Workload, shaping
from automc.trainers import LEARNING_RATES

_APPLYING = ("methods.prune", "methods.quantize", "methods.granularity", "methods.sparsity")


def searched_hyperparameters(workload: Workload) -> tuple[Choice | Range, ...]:
    """The config's, and the learning rate unless the config sets it or leaves the optimizer open."""
    config = workload.config
    searched = config.hyperparameters()
    if config.train.epochs == 0:
        return tuple(dimension for dimension in searched if acts_before_training(dimension))
    if config.train.lr is not None or any(dimension.name == "train.optimizer" for dimension in searched):
        return searched
    low, high = (rate * workload.lr_scale for rate in LEARNING_RATES[workload.optimizer])
    return (*searched, Range("train.lr", low, high, log=True))


def acts_before_training(dimension: Choice | Range) -> bool:
    return dimension.name in _APPLYING or bool(shaping({dimension.name: None}))


def defaults(dimensions: tuple[Choice | Range, ...]) -> Point:
    return {dimension.name: default_of(dimension) for dimension in dimensions}
