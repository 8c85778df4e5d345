"""Settles `target.width_folding: auto` for a run."""

from automc.config import Config
from automc.runtimes import runtime_of
from automc.store import RunFolder

_KEY = "target.width_folding"


def with_settled_folding(config: Config) -> Config:
    """A run keeps the form that it began with, so that its trials compare. A goal in size saves the bytes."""
    if config.target.width_folding != "auto":
        return config
    if (stored := RunFolder(config.output).identity()) is not None:
        folds = _KEY in stored
    else:
        folds = _folds(config) and "size" not in (config.goal.minimize, *config.goal.limits)
    if folds == _folds(config):
        return config
    return config.model_copy(update={"target": config.target.model_copy(update={"width_folding": folds})})


def folding_identity(config: Config) -> dict[str, str]:
    """Its part of a run's identity. That is empty without folding, as in the folders of releases that had none."""
    return {_KEY: "True"} if _folds(config) else {}


def _folds(config: Config) -> bool:
    return runtime_of(config.target).int8_format.width_folding
