"""Makes the model's inputs from pictures, texts or arrays. Each way returns the splits, and how it was done."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from automc.config import DataConfig, ImageConfig
from automc.core import InputError
from automc.data._box_targets import box_targets
from automc.data._categories import Labels
from automc.data._examples import Examples
from automc.data._images import choose_format, decode
from automc.data._memory import require_memory
from automc.data._split import Split
from automc.data._store import Store
from automc.data._tokens import Tokenizer, TokenSplit, median_length

Made = tuple[dict[str, Split], dict[str, Any]]
_BYTES_FOR_A_TOKEN = 48


def image_settings(written: ImageConfig, defaults: Mapping[str, Any], task: str) -> ImageConfig:
    if task != "detection":
        return written.with_defaults(defaults)
    image = written.with_defaults({**defaults, "resize": "stretch", "crop": 1.0})
    if image.resize == "crop" or image.crop != 1:
        raise InputError("data.image: cropping would cut objects off. For detection, resize is stretch or letterbox")
    return image


def from_pictures(
    image: ImageConfig, examples: Mapping[str, Examples], labels: Mapping[str, Any], categories: Labels, memory: int
) -> Made:
    form, splits = choose_format(image, examples), {}
    store = Store(_count(examples) * math.prod(form.shape), memory, "lower data.image.size.")
    for name, found in examples.items():
        sizes = np.empty((found.count, 2), np.int32)
        pixels = store.keep(decode(found, form, sizes), (found.count, *form.shape), np.uint8)
        targets = box_targets(found.annotations, categories, sizes, form) if found.annotations else labels[name]
        splits[name] = Split(pixels, targets, normalization=(form.mean, form.std))
    return splits, form.describe()


def from_texts(
    config: DataConfig, examples: Mapping[str, Examples], labels: Mapping[str, Any], tokenizer: Tokenizer
) -> Made:
    # No text has many more tokens than characters.
    longest = sum(len(max(column, key=len)) for column in examples["train"].texts)
    tokens = examples["train"].count * min(longest, tokenizer.max_length)
    require_memory(_BYTES_FOR_A_TOKEN * tokens, "Use fewer rows, or a lower data.max_length.")
    arrays = {name: tokenizer(*found.texts) for name, found in examples.items()}
    length = min(median_length(arrays.get("validation", arrays["train"])), arrays["train"]["attention_mask"].shape[1])
    splits: dict[str, Split] = {name: TokenSplit(arrays[name], labels[name], length=length) for name in examples}
    return splits, {"text": list(config.text), "max_length": tokenizer.max_length}


def from_arrays(image: ImageConfig, examples: Mapping[str, Examples], labels: Mapping[str, Any], memory: int) -> Made:
    if any(found.pictures for found in examples.values()):
        raise InputError("Some splits hold PIL images and others tensors. Give them all the same transform")
    for key in ("mean", "std", "channels", "color"):
        if getattr(image, key) not in (None, "rgb"):
            raise InputError(f"data.image.{key} is for image files and PIL images; tensors are used as they are")
    if not (features := examples["train"].features):
        return {name: Split(found.arrays, labels[name], size=image.size) for name, found in examples.items()}, {}
    store, splits = Store(4 * _count(examples) * len(features), memory, "use fewer rows or columns."), {}
    for name, found in examples.items():
        assert found.rows is not None
        rows = store.keep(found.rows(), (found.count, len(features)), np.float32)
        splits[name] = Split(rows, labels[name], size=image.size)
    return splits, {"features": list(features), "dtype": "float32"}


def _count(examples: Mapping[str, Examples]) -> int:
    return sum(found.count for found in examples.values())


def free_axes(examples: Mapping[str, Examples], size: int | None) -> tuple[tuple[int, int], ...]:
    kinds = {shapes for found in examples.values() for shapes in found.shapes}
    if len({tuple(map(len, shapes)) for shapes in kinds}) > 1:
        raise InputError("The inputs differ between splits or batches in their number of tensors, or of axes")
    return tuple(
        (leaf, axis)
        for leaf, shapes in enumerate(zip(*kinds, strict=True))
        for axis, lengths in enumerate(zip(*shapes, strict=True), 1)
        if len(set(lengths)) > 1 and not (size and axis > 1)
    )
