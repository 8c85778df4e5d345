"""Rewrites a model into plain float32 layers that compute the same function."""

from automc.models.normalising._normalise import NormalisedModel, make_callable, normalise, replay_normalisation
from automc.models.normalising._wrappers import copy_of, replace_modules, unwrapped

__all__ = [
    "NormalisedModel",
    "copy_of",
    "make_callable",
    "normalise",
    "replace_modules",
    "replay_normalisation",
    "unwrapped",
]
