"""Reads, checks and encodes every split."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from automc.config import DataConfig, code_digest, load_code
from automc.core import InputError
from automc.data._augment import AUGMENTATIONS, Transform, seeded
from automc.data._digest import digest_of
from automc.data._examples import Examples
from automc.data._split import Split, spread_rows
from automc.data._targets import TargetFormat
from automc.data._tokens import Tokenizer
from automc.data.encode._inputs import InputSettings
from automc.data.readers._arrays import holds_arrays, open_arrays
from automc.data.storage._disk_cache import DiskArray, DiskCache
from automc.data.storage._memory import available_memory

_SPLITS = ("train", "validation", "test")


@dataclass(frozen=True)
class Data:
    """A search's splits, and what is known of them."""

    train: Split
    validation: Split
    test: Split | None
    classes: tuple[int | str, ...]
    """The labels in the order of the model's outputs; empty where the labels are output indices."""
    default_split: bool
    """The validation set is a share of the training data."""
    preprocessing: dict[str, Any]
    """How a picture, a text or a row becomes the model's input; empty where the user's own code made the tensors."""
    digest: str
    """Changes with any example, label or transform, and not with where the files lie."""
    warnings: tuple[str, ...]
    free_axes: tuple[tuple[int, int], ...]
    """Those that vary between the user's batches or splits: an input's place among the tensors, and its axis."""
    memory: int
    """The bound in force, in bytes."""
    disk_cache: DiskCache | None
    """The file that the inputs are streamed from, where they exceed it."""
    original_statistics: list[Tensor] | None = None
    """Without labels: the task's statistics of the PyTorch model on the validation set, from when it was labelled."""


def load_data(
    config: DataConfig,
    seed: int,
    target_format: TargetFormat,
    given: Mapping[str, Any] | None = None,
    image_defaults: Mapping[str, Any] | None = None,
    tokenizer: Tokenizer | None = None,
) -> Data:
    """Reads, encodes and splits the data. `given` holds Datasets or DataLoaders, to use in place of the config's."""
    memory = config.memory or available_memory() // 4
    examples = _read(config, seed, target_format, given)
    encoded = target_format.encode(examples, InputSettings(config, image_defaults or {}, tokenizer, memory))
    warnings = encoded.warnings
    if not examples["train"].labelled and not config.unlabelled:
        warnings += ("The training data has no labels, so training only imitates the original.",)

    steps = tuple(_augmentation(name, encoded.preprocessing.get("color") == "BGR") for name in config.augment)
    splits = {
        name: replace(split, augmentations=steps, batching=target_format, source=examples[name].source)
        for name, split in encoded.splits.items()
    }
    whole = splits["train"]
    if any(isinstance(step, Transform) for step in steps):
        # A transform that fails should do so now, and not in a trial.
        whole.batch(spread_rows(whole, 8), torch.Generator().manual_seed(0))
    default_split = "validation" not in splits
    if default_split and whole.source is not None:
        raise InputError("A task's own `train` or `evaluate` gets your loaders whole, so give a 'validation' one too")
    if default_split:
        splits["train"], splits["validation"] = target_format.hold_out(whole, examples["train"], seed)

    augment = tuple(name if name in AUGMENTATIONS else code_digest(name) for name in config.augment)
    settings = (encoded.classes, encoded.preprocessing, augment, encoded.image_size)
    return Data(
        train=splits["train"],
        validation=splits["validation"],
        test=splits.get("test"),
        classes=encoded.classes,
        default_split=default_split,
        preprocessing=encoded.preprocessing,
        digest=digest_of(splits, settings, target_format.nested),
        warnings=warnings,
        free_axes=_free_axes(examples, resized=encoded.image_size is not None),
        memory=memory,
        disk_cache=whole.arrays.disk_cache if isinstance(whole.arrays, DiskArray) else None,
    )


def _read(
    config: DataConfig, seed: int, target_format: TargetFormat, given: Mapping[str, Any] | None
) -> dict[str, Examples]:
    if given is not None:
        examples = _read_python(_checked(given, "data", config), config, seed, target_format)
    elif config.source is not None:
        given = _checked(_call_source(config.source, seed), "What data.source returns", config)
        examples = _read_python(given, config, seed, target_format)
    elif config.train is None:
        raise InputError("There is no training data: set data.train or data.source")
    elif holds_arrays(config):
        examples = _read_python(open_arrays(config), config, seed, target_format)
    else:
        examples = target_format.read_files(config)
    for name, found in examples.items():
        if not found.count:
            raise InputError(f"The {name} data holds no examples")
        if not (found.labelled or config.unlabelled or (name == "train" and "validation" in examples)):
            raise InputError(f"The {name} data has no labels. Give {target_format.description}, or set data.label=none")
    return examples


def _call_source(source: str, seed: int) -> Any:
    load = load_code(source, "data.source")
    try:
        with seeded(seed):
            return load()
    except Exception as error:
        raise InputError(f"data.source failed: {type(error).__name__}: {error}") from error


def _checked(given: object, what: str, config: DataConfig) -> Mapping[str, Any]:
    if not isinstance(given, Mapping) or given.get("train") is None or not set(given) <= set(_SPLITS):
        found = f"has {list(given)}" if isinstance(given, Mapping) else f"is a {type(given).__name__}"
        raise InputError(f"{what} must be a dict with 'train', and optionally 'validation' and 'test', but it {found}")
    if config.features or config.text or config.group:
        raise InputError("data.features, data.text and data.group name columns, which data from Python does not have")
    return given


def _read_python(
    given: Mapping[str, Any], config: DataConfig, seed: int, target_format: TargetFormat
) -> dict[str, Examples]:
    examples = {}
    for offset, name in enumerate(_SPLITS):
        if given.get(name) is not None:
            # A seed each, or a dataset that generates its examples would give every split the same ones.
            with seeded(seed + 1 + offset):
                examples[name] = target_format.read_python(given[name], name, config)
    return examples


def _augmentation(name: str, bgr: bool) -> str | Transform:
    return name if name in AUGMENTATIONS else Transform(load_code(name, "data.augment"), Path(name).name, bgr)


def _free_axes(examples: Mapping[str, Examples], resized: bool) -> tuple[tuple[int, int], ...]:
    kinds = {shapes for found in examples.values() for shapes in found.shapes}
    if len({tuple(map(len, shapes)) for shapes in kinds}) > 1:
        raise InputError("The inputs differ between splits or batches in their number of tensors, or of axes")
    return tuple(
        (leaf, axis)
        for leaf, shapes in enumerate(zip(*kinds, strict=True))
        for axis, lengths in enumerate(zip(*shapes, strict=True), 1)
        if len(set(lengths)) > 1 and not (resized and axis > 1)
    )
