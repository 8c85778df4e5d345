"""Building a model from its source, and reading and writing its weights."""

from automc.models._build import as_built, build_model, has_weights, image_settings, load_source, load_tokenizer
from automc.models._calling import forward
from automc.models._weights import load_weights, load_weights_file, save_weights, weights_digest

__all__ = [
    "as_built",
    "build_model",
    "forward",
    "has_weights",
    "image_settings",
    "load_source",
    "load_tokenizer",
    "load_weights",
    "load_weights_file",
    "save_weights",
    "weights_digest",
]
