"""Building a model from its source, and reading and writing its weights."""

from automc.models._build import (
    as_built,
    build_model,
    has_weights,
    image_settings,
    load_source,
    load_tokenizer,
    unwrapped,
)
from automc.models._calling import call, forward, input_names, output_names, predict, watching
from automc.models._detectors import count_classes, dense_outputs_and_loss, input_side, is_detector
from automc.models._weights import load_weights, load_weights_file, save_weights, weights_digest

__all__ = [
    "as_built",
    "build_model",
    "call",
    "count_classes",
    "dense_outputs_and_loss",
    "forward",
    "has_weights",
    "image_settings",
    "input_names",
    "input_side",
    "is_detector",
    "load_source",
    "load_tokenizer",
    "load_weights",
    "load_weights_file",
    "output_names",
    "predict",
    "save_weights",
    "unwrapped",
    "watching",
    "weights_digest",
]
