"""Writes an image processor as values for `data.image`, and checks them against the processor on one picture."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from automc.models._adapter import Preprocess, UnknownPreprocessing
from automc.models.huggingface._head import hub_args, transformers

# From this size ConvNeXt's processor stretches, and ignores its own `crop_pct`.
_STRETCHED_FROM = 384
_WIDE, _SQUARE = (640, 480), (480, 480)
# The mean difference may be this share of the pixels' range, or what a shift by this many pixels makes: processors
# round their crops to whole pixels.
_TOLERANCE, _SHIFT = 0.01, 0.75


def processor_settings(name: str, args: dict[str, Any], preprocess: Preprocess, whole_image: bool) -> dict[str, Any]:
    """The values for `data.image` that match a checkpoint's image processor.

    With `whole_image`, as for a detector, a processor that keeps each picture's shape is matched by stretching.
    """
    try:
        processor = transformers().AutoImageProcessor.from_pretrained(name, **hub_args(args))
    except OSError:  # A model that was saved alone leaves its preprocessing to `data.image`.
        return {}
    keeps_shape = len({_pixels(processor, Image.new("RGB", size)).shape for size in (_WIDE, _SQUARE)}) > 1
    colours = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    picture = Image.fromarray(colours).resize(_SQUARE if keeps_shape else _WIDE, Image.Resampling.BICUBIC)
    wanted = _pixels(processor, picture)
    allowed = max(_TOLERANCE * (wanted.max() - wanted.min()), _SHIFT * wanted.diff().abs().mean())
    for settings in _candidates(processor, picture.size, measured_only=whole_image):
        found = preprocess(picture, settings)
        if found.shape == wanted.shape and (found - wanted).abs().mean() <= allowed:
            return settings
    raise UnknownPreprocessing(
        f"model.source: automc cannot make the pixels that the {type(processor).__name__} of {name} makes. "
        "Set data.image.size, mean and std yourself, or give preprocessed tensors through data.source"
    )


def _candidates(processor: Any, size: tuple[int, int], measured_only: bool) -> Iterator[dict[str, Any]]:
    """Stated values come first, since they are exact where they mean what they usually do."""
    if not measured_only:
        with suppress(KeyError):
            yield _stated_settings(processor.to_dict())
    yield _measured_settings(processor, size)


def _stated_settings(stated: dict[str, Any]) -> dict[str, Any]:
    resized = stated["size"].get("shortest_edge") or stated["size"]["height"]
    size = stated["crop_size"]["height"] if stated.get("do_center_crop") else resized
    stretches = not stated["size"].get("shortest_edge") or ("crop_pct" in stated and resized >= _STRETCHED_FROM)
    crop = stated["crop_pct"] if stated.get("crop_pct") and not stretches else size / resized
    settings = {
        "size": size,
        "channels": 3,
        "resize": "stretch" if stretches else "crop",
        "crop": min(crop, 1.0),
        "interpolation": _interpolation(stated),
    }
    if stated.get("do_normalize"):
        settings |= {"mean": stated["image_mean"], "std": stated["image_std"]}
    return settings


def _measured_settings(processor: Any, size: tuple[int, int]) -> dict[str, Any]:
    """An image processor's settings, inferred from test images.

    These are black, white, and a picture whose red rises rightwards and whose green downwards.
    """
    black, white = (
        _pixels(processor, Image.new("RGB", size, colour)).double().mean((1, 2)) for colour in ("black", "white")
    )
    std = 1 / (white - black)
    mean = -black * std
    rising = Image.linear_gradient("L")
    planes = [rising.transpose(Image.Transpose.TRANSPOSE).resize(size), rising.resize(size), Image.new("L", size)]
    seen = _pixels(processor, Image.merge("RGB", planes)) * std[:, None, None] + mean[:, None, None]
    is_bgr = bool(seen[-1].mean() > seen[0].mean())
    kept_width, kept_height = _rise(seen[-1 if is_bgr else 0].mean(0)), _rise(seen[len(seen) // 2].mean(1))
    height, width = seen.shape[1:]
    crop = round(max(kept_width, kept_height), 3)
    return {
        "size": height if height == width else [height, width],
        "channels": 3,
        "resize": "stretch" if abs(kept_width - kept_height) < 0.02 else "crop",
        "crop": 1.0 if crop > 0.99 else crop,
        "interpolation": _interpolation(processor.to_dict()),
        "color": "bgr" if is_bgr else "rgb",
        "mean": [round(value, 6) for value in mean.tolist()],
        "std": [round(value, 6) for value in std.tolist()],
    }


def _rise(values: Tensor) -> float:
    """How much the values rise from one edge to the other, by a least-squares line."""
    return float(np.polyfit(np.arange(len(values)) / len(values), values.numpy(), 1)[0]) * 255 / 256


def _interpolation(stated: dict[str, Any]) -> str:
    of_timm = (stated.get("data_config") or {}).get("interpolation")
    return "bicubic" if stated.get("resample") == Image.Resampling.BICUBIC or of_timm == "bicubic" else "bilinear"


def _pixels(processor: Any, picture: Image.Image) -> Tensor:
    return torch.as_tensor(processor(picture, return_tensors="pt")["pixel_values"])[0].float()
