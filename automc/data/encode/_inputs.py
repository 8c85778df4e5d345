"""Encodes the model's inputs from pictures, texts, tables or tensors."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from automc.config import DataConfig, ImageConfig, ImageSize
from automc.core import InputError
from automc.data._examples import Examples
from automc.data._split import Split
from automc.data._tokens import Tokenizer, require_memory_for_tokens, token_splits
from automc.data.encode._images import ImageFormat, ImageProblems, choose_format, decode
from automc.data.encode._labels import Classes
from automc.data.storage._disk_cache import chunks_of
from automc.data.storage._store import Store

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|index|idx|row|no)|unnamed: 0)|.*[a-z](Id|ID)")
_FEWEST_ROWS_FOR_AN_ID = 10


@dataclass(frozen=True)
class InputSettings:
    """What encoding needs to know of the config and the model."""

    config: DataConfig
    image_defaults: Mapping[str, Any]
    """The model's values for the keys of `data.image` that the user left out."""
    tokenizer: Tokenizer | None
    memory: int


@dataclass(frozen=True)
class EncodedData:
    """Every split that the user gave, and how its inputs were made."""

    splits: dict[str, Split]
    preprocessing: dict[str, Any]
    image_size: ImageSize | None = None
    """`data.image.size`, or the model's default for it."""
    classes: Classes = ()
    warnings: tuple[str, ...] = ()


def encode_inputs(examples: Mapping[str, Examples], labels: Mapping[str, Any], settings: InputSettings) -> EncodedData:
    """Makes splits of whichever kind of input the examples hold. `labels` has each split's targets."""
    if settings.tokenizer:
        return _encode_texts(settings.config, examples, labels, settings.tokenizer)
    if all(found.pictures for found in examples.values()):
        image = settings.config.image.with_defaults(settings.image_defaults)
        return encode_images(examples, image, settings.memory, lambda name, *_: labels[name])
    return _encode_arrays(settings.config.image, examples, labels, settings.memory)


def encode_images(
    examples: Mapping[str, Examples],
    image: ImageConfig,
    memory: int,
    targets_of: Callable[[str, np.ndarray, ImageFormat], Any],
) -> EncodedData:
    """Decodes and resizes each split's images.

    `targets_of` is given a split's name, each picture's own width and height, and the format it was resized to.
    """
    form = choose_format(image, examples)
    store = Store(_count(examples) * math.prod(form.shape), memory, "lower data.image.size.")
    problems = ImageProblems()
    sizes = {name: np.empty((found.count, 2), np.int32) for name, found in examples.items()}
    pixels = {
        name: store.keep(decode(found, form, sizes[name], problems), (found.count, *form.shape), np.uint8)
        for name, found in examples.items()
    }
    problems.refuse_unreadable()
    splits = {
        name: Split(pixels[name], targets_of(name, sizes[name], form), normalization=(form.mean, form.std))
        for name in examples
    }
    return EncodedData(splits, form.describe(), image.size, warnings=problems.warnings())


def uncropped(image_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A model's defaults for `data.image`, for a task whose targets cover the whole image."""
    resize = "letterbox" if image_defaults.get("resize") == "letterbox" else "stretch"
    return {**image_defaults, "resize": resize, "crop": 1.0}


def _encode_texts(
    config: DataConfig, examples: Mapping[str, Examples], labels: Mapping[str, Any], tokenizer: Tokenizer
) -> EncodedData:
    require_memory_for_tokens(examples["train"].texts, tokenizer)
    splits = token_splits({name: tokenizer(*found.texts) for name, found in examples.items()}, labels)
    return EncodedData(splits, {"text": list(config.text), "max_length": tokenizer.max_length}, config.image.size)


def _encode_arrays(
    image: ImageConfig, examples: Mapping[str, Examples], labels: Mapping[str, Any], memory: int
) -> EncodedData:
    if any(found.pictures for found in examples.values()):
        raise InputError("Some splits hold PIL images and others tensors. Give them all the same transform")
    for key in ("mean", "std", "channels", "color"):
        if getattr(image, key) not in (None, "rgb"):
            raise InputError(f"data.image.{key} is for image files and PIL images; tensors are used as they are")
    features = examples["train"].features
    if not features:
        splits = {name: Split(found.arrays, labels[name], size=image.size) for name, found in examples.items()}
        return EncodedData(splits, {}, image.size)
    store, splits = Store(4 * _count(examples) * len(features), memory, "use fewer rows or columns."), {}
    for name, found in examples.items():
        assert found.rows is not None
        rows = store.keep(found.rows(), (found.count, len(features)), np.float32)
        splits[name] = Split(rows, labels[name], size=image.size)
    warnings = tuple(
        f"The feature {name!r} looks like a row id. Leave it out, with data.features."
        for name in _row_ids(features, splits["train"].arrays)
    )
    return EncodedData(splits, {"features": list(features), "dtype": "float32"}, warnings=warnings)


def _count(examples: Mapping[str, Examples]) -> int:
    return sum(found.count for found in examples.values())


def _row_ids(features: Sequence[str], array: Any) -> list[str]:
    """The features that seem to number the rows: distinct whole numbers, which are consecutive or are named so."""
    if len(array) < _FEWEST_ROWS_FOR_AN_ID:
        return []
    whole, low, high = np.ones(len(features), bool), np.full(len(features), np.inf), np.full(len(features), -np.inf)
    for chunk in chunks_of(array):
        whole &= (chunk == chunk.round()).all(0)
        low, high = np.minimum(low, chunk.min(0)), np.maximum(high, chunk.max(0))
    named = np.array([bool(_ID_NAME.fullmatch(name)) for name in features])
    suspects = np.flatnonzero(whole & (named | (high - low == len(array) - 1)))
    values = np.sort(np.concatenate([chunk[:, suspects] for chunk in chunks_of(array)]), axis=0)
    return [features[at] for at in suspects[(values[1:] != values[:-1]).all(0)]]
