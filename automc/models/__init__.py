"""Building a model from its source, calling it through its family's adapter, and reading and writing its weights."""

from automc.models._adapter import BuildOptions, BuiltModel, ModelAdapter, call, numbered, tensors_in
from automc.models._build import (
    adopt,
    build,
    build_model,
    check_against_source,
    has_weights,
    image_settings,
    load_source,
    load_tokenizer,
)
from automc.models._registry import adapter_of, forward, predict, watching
from automc.models._torchvision_detectors import TorchvisionDetectorAdapter
from automc.models._traits import is_transformer
from automc.models._weights import load_weights, load_weights_file, save_weights, weights_digest
from automc.models.huggingface import SentenceEncoderAdapter, TextAdapter, Tokenizer, pipeline_of, serving_files
from automc.models.normalising import (
    NormalisedModel,
    copy_of,
    make_callable,
    normalise,
    replace_modules,
    replay_normalisation,
    unwrapped,
)
from automc.models.ultralytics import UltralyticsAdapter

__all__ = [
    "BuildOptions",
    "BuiltModel",
    "ModelAdapter",
    "NormalisedModel",
    "SentenceEncoderAdapter",
    "TextAdapter",
    "Tokenizer",
    "TorchvisionDetectorAdapter",
    "UltralyticsAdapter",
    "adapter_of",
    "adopt",
    "build",
    "build_model",
    "call",
    "check_against_source",
    "copy_of",
    "forward",
    "has_weights",
    "image_settings",
    "is_transformer",
    "load_source",
    "load_tokenizer",
    "load_weights",
    "load_weights_file",
    "make_callable",
    "normalise",
    "numbered",
    "pipeline_of",
    "predict",
    "replace_modules",
    "replay_normalisation",
    "save_weights",
    "serving_files",
    "tensors_in",
    "unwrapped",
    "watching",
    "weights_digest",
]
