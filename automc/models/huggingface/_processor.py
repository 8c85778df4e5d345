from typing import Any

from PIL import Image

from automc.core import InputError
from automc.models.huggingface._head import hub_args, transformers

# From this size ConvNeXt's processor stretches, and ignores its own `crop_pct`.
_STRETCHED_FROM = 384


def processor_settings(name: str, args: dict[str, Any]) -> dict[str, Any]:
    try:
        found = transformers().AutoImageProcessor.from_pretrained(name, **hub_args(args)).to_dict()
    except OSError:  # A model that was saved alone leaves its preprocessing to `data.image`.
        return {}
    if found.get("do_flip_channel_order"):
        raise InputError(f"model.source: {name} takes BGR images, which this version of automc does not make")
    resized = found["size"].get("shortest_edge") or found["size"]["height"]
    size = found["crop_size"]["height"] if found.get("do_center_crop") else resized
    stretches = not found["size"].get("shortest_edge") or ("crop_pct" in found and resized >= _STRETCHED_FROM)
    return {
        "size": size,
        "channels": 3,
        "resize": "stretch" if stretches else "crop",
        "crop": min((not stretches and found.get("crop_pct")) or size / resized, 1.0),
        "interpolation": "bicubic" if found["resample"] == Image.Resampling.BICUBIC else "bilinear",
        **({"mean": found["image_mean"], "std": found["image_std"]} if found.get("do_normalize") else {}),
    }
