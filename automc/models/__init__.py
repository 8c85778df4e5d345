"""Building a model from its source, calling it through its family's adapter, and reading and writing its weights."""

from automc.models._adapter import BuildOptions, ModelAdapter, call, numbered
from automc.models._build import build, build_model, has_weights, image_settings, load_source, load_tokenizer, unwrapped
from automc.models._old_names import (
    as_built,
    count_classes,
    dense_outputs_and_loss,
    input_names,
    input_side,
    is_detector,
    output_names,
)
from automc.models._registry import adapter_of, forward, predict, watching
from automc.models._torchvision_detectors import TorchvisionDetectorAdapter
from automc.models._traits import is_transformer
from automc.models._weights import load_weights, load_weights_file, save_weights, weights_digest

__all__ = [
    "BuildOptions",
    "ModelAdapter",
    "TorchvisionDetectorAdapter",
    "adapter_of",
    "as_built",
    "build",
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
    "is_transformer",
    "load_source",
    "load_tokenizer",
    "load_weights",
    "load_weights_file",
    "numbered",
    "output_names",
    "predict",
    "save_weights",
    "unwrapped",
    "watching",
    "weights_digest",
]
