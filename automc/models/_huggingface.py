"""Classifiers of text and of images from Hugging Face's transformers, by name or from a folder."""

from inspect import signature
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from automc.core import InputError, first_line

_LONGEST_BY_DEFAULT = 512
_HUB_KEYS = ("revision", "subfolder", "cache_dir", "local_files_only")
# From this size ConvNeXt's processor stretches, and ignores its own `crop_pct`.
_STRETCHED_FROM = 384


def _library() -> Any:
    try:
        import transformers
    except ModuleNotFoundError:
        raise InputError("model.source: an hf: model needs transformers. Run `pip install transformers`") from None
    transformers.logging.disable_progress_bar()
    return transformers


def _where(args: dict[str, Any]) -> dict[str, Any]:
    """The arguments that say which files to load."""
    return {key: args[key] for key in _HUB_KEYS if key in args}


def _takes_images(config: Any) -> bool:
    return type(config) in _library().MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING


def from_huggingface(name: str, download: bool, /, **args: Any) -> nn.Module:
    library = _library()
    # Plain attention exports to fewer operators than the fused kind.
    config, loading = library.AutoConfig.from_pretrained(
        name, return_unused_kwargs=True, **{"attn_implementation": "eager"} | args
    )
    kind = (
        library.AutoModelForImageClassification if _takes_images(config) else library.AutoModelForSequenceClassification
    )
    loading |= _where(args)
    return (kind.from_pretrained(name, config=config, **loading) if download else kind.from_config(config)).float()


def huggingface_images(name: str, model: nn.Module, args: dict[str, Any]) -> dict[str, Any]:
    if not _takes_images(model.config):
        return {}
    try:
        found = _library().AutoImageProcessor.from_pretrained(name, **_where(args)).to_dict()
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


class Tokenizer:
    def __init__(self, name: str, model: Any, args: dict[str, Any], max_length: int | None) -> None:
        try:
            self._tokenizer = _library().AutoTokenizer.from_pretrained(name, padding_side="right", **_where(args))
        except (OSError, ValueError) as error:
            raise InputError(f"model.source: {name} has no tokenizer: {first_line(error)}") from None
        if self._tokenizer.pad_token is None:
            raise InputError(f"model.source: the tokenizer of {name} has no token to pad with")
        positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        limit = min(self._tokenizer.model_max_length, positions or self._tokenizer.model_max_length)
        if max_length and max_length > limit:
            raise InputError(f"data.max_length is {max_length}, but {name} takes at most {limit} tokens")
        self.max_length = max_length or min(limit, _LONGEST_BY_DEFAULT)
        self._takes_types = "token_type_ids" in signature(model.forward).parameters

    def __call__(self, *columns: list[str]) -> dict[str, np.ndarray]:
        settings = {"padding": True, "truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        found = self._tokenizer(*columns, **settings, return_tensors="np")
        return {name: array for name, array in found.items() if name != "token_type_ids" or self._takes_types}

    def file(self) -> bytes:
        """tokenizer.json, which pads and truncates as the last call did."""
        return self._tokenizer.backend_tokenizer.to_str().encode()
