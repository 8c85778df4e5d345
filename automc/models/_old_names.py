"""Names from before `ModelAdapter`, until their callers have moved to it."""

from typing import Any

from automc.config import split_hub
from automc.models._adapter import ModelAdapter, numbered
from automc.models._build import has_weights
from automc.models._registry import adapter_of
from automc.models._torchvision_detectors import TorchvisionDetectorAdapter

is_detector = TorchvisionDetectorAdapter.accepts
input_names = ModelAdapter(None).input_names


def count_classes(model: Any) -> Any:
    return adapter_of(model).class_count


def input_side(model: Any) -> int:
    return adapter_of(model).image_settings()["size"]


def dense_outputs_and_loss(model: Any, images: Any, targets: Any) -> Any:
    return TorchvisionDetectorAdapter(model).training_outputs_and_loss(images, targets)


def output_names(model: Any, count: int, shipped: bool) -> list[str]:
    return adapter_of(model).output_names(count) if shipped else numbered("output", count)


def as_built(config: Any, model: Any) -> Any:
    if not split_hub(config.source or ""):
        return config
    chosen = {name: getattr(model, name) for name in ("transform_input", "aux_logits") if hasattr(model, name)}
    if config.weights is None and not has_weights(config) and is_detector(model):
        chosen |= {"weights_backbone": config.args.get("weights_backbone", "DEFAULT")}
    return config.model_copy(update={"args": config.args | chosen})
