"""Building a model from its source, and reading and writing its weights."""

from automc.models._build import build_model
from automc.models._calling import forward
from automc.models._weights import load_weights, load_weights_file, save_weights, weights_digest

__all__ = ["build_model", "forward", "load_weights", "load_weights_file", "save_weights", "weights_digest"]
