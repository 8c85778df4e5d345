"""Models that a library builds by name, each with the preprocessing that its weights were trained for."""

from collections.abc import Callable
from inspect import signature
from typing import Any

from torch import nn

from automc.core import InputError
from automc.models._detectors import is_detector
from automc.models._huggingface import from_huggingface, huggingface_images


def _from_timm(name: str, download: bool, /, **args: Any) -> nn.Module:
    try:
        import timm
    except ModuleNotFoundError:
        raise InputError("model.source: a timm: model needs the timm package. Run `pip install timm`") from None
    args.setdefault("pretrained", download)
    return timm.create_model(name, **args)


def _timm_images(name: str, model: nn.Module, args: dict[str, Any]) -> dict[str, Any]:
    from timm.data import resolve_model_data_config

    found = resolve_model_data_config(model, args)
    channels, size, _ = found["input_size"]
    return {
        "size": args.get("img_size", size),
        "channels": channels,
        "mean": found["mean"][:channels],
        "std": found["std"][:channels],
        "resize": "stretch" if found["crop_mode"] == "squash" else "crop",
        "crop": min(found["crop_pct"], 1.0),
        "interpolation": found["interpolation"],
    }


def _from_torchvision(name: str, download: bool, /, **args: Any) -> nn.Module:
    from torchvision.models import get_model, get_model_builder

    defaults = {"weights": "DEFAULT" if download else None}
    # A detector without weights would still download its backbone's.
    if not download and "weights_backbone" in signature(get_model_builder(name)).parameters:
        defaults["weights_backbone"] = None
    return get_model(name, **defaults | args)


def _torchvision_images(name: str, model: nn.Module, args: dict[str, Any]) -> dict[str, Any]:
    from torchvision.models import get_model_weights

    if is_detector(model):
        return {}
    found = get_model_weights(name).verify(args.get("weights") or "DEFAULT").transforms()
    if not hasattr(found, "mean"):
        raise InputError(f"model.source: of torchvision's detectors, Faster R-CNN and SSD are supported, not {name}")
    if not hasattr(found, "crop_size"):
        return {"channels": 3, "mean": found.mean, "std": found.std}
    return {
        "size": found.crop_size[0],
        "channels": 3,
        "mean": found.mean,
        "std": found.std,
        "crop": min(found.crop_size[0] / found.resize_size[0], 1.0),
        "interpolation": found.interpolation.value,
    }


HUBS: dict[str, tuple[Callable[..., nn.Module], Callable[[str, nn.Module, dict[str, Any]], dict[str, Any]]]] = {
    "timm": (_from_timm, _timm_images),
    "torchvision": (_from_torchvision, _torchvision_images),
    "hf": (from_huggingface, huggingface_images),
}
