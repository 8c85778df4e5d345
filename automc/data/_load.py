from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from automc.config import DataConfig, code_digest, load_code
from automc.core import CustomTask, InputError
from automc.data._augment import AUGMENTATIONS, Transform
from automc.data._box_targets import empty_boxes
from automc.data._categories import Labels, number_categories
from automc.data._digest import digest_of
from automc.data._examples import Examples
from automc.data._holdout import hold_out, hold_out_identities, stratifiable
from automc.data._inputs import free_axes, from_arrays, from_pictures, from_texts, image_settings
from automc.data._labels import encode_labels, identity_names, some
from automc.data._raw_targets import is_dense
from automc.data._row_ids import row_ids
from automc.data._sources import read_examples
from automc.data._split import Split, spread_rows
from automc.data._spool import DiskArray, DiskCache
from automc.data._tokens import Tokenizer


@dataclass(frozen=True)
class Data:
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


def load_data(
    config: DataConfig,
    seed: int,
    given: Mapping[str, Any] | None = None,
    task: str = "classification",
    image_defaults: Mapping[str, Any] | None = None,
    tokenizer: Tokenizer | None = None,
    outputs: int | None = None,
    custom: CustomTask | None = None,
) -> Data:
    """Read, check and decode every split. `given` holds Datasets or DataLoaders, to use in place of the config's.

    `outputs` is a torchvision detector's number of classes, with the background.
    """
    if task == "embedding" and (config.classes or (config.group and not config.unlabelled)):
        raise InputError(
            "An embedding's labels are identities, which stay together. Leave out data.classes and data.group"
        )
    memory = config.memory or psutil.virtual_memory().available // 4
    examples = read_examples(config, seed, given, task, custom)
    labels, classes = encode_labels(examples, task, config.classes)
    categories: Labels = {}
    if task == "detection":
        categories, classes = number_categories(examples, config.classes, outputs)
    image = config.image
    if tokenizer:
        splits, preprocessing = from_texts(config, examples, labels, tokenizer)
    elif all(found.pictures for found in examples.values()):
        image = image_settings(image, image_defaults or {}, task)
        splits, preprocessing = from_pictures(image, examples, labels, categories, memory)
    else:
        splits, preprocessing = from_arrays(image, examples, labels, memory)

    steps = tuple(_augmentation(name, preprocessing.get("color") == "BGR") for name in config.augment)
    for name, split in splits.items():
        splits[name] = replace(split, augmentations=steps, task=task, source=examples[name].source)
    _try_augmentations(splits["train"])
    undivided = splits["train"].arrays
    default_split = "validation" not in splits
    if default_split:
        splits["train"], splits["validation"] = _divided(splits["train"], examples["train"], seed)
    augment = tuple(name if name in AUGMENTATIONS else code_digest(name) for name in config.augment)
    return Data(
        splits["train"],
        splits["validation"],
        splits.get("test"),
        classes,
        default_split,
        preprocessing,
        digest_of(splits, (classes, preprocessing, augment, image.size)),
        _doubts(config, examples, undivided, task),
        free_axes(examples, image.size),
        memory,
        undivided.disk_cache if isinstance(undivided, DiskArray) else None,
    )


def _augmentation(name: str, bgr: bool) -> str | Transform:
    return name if name in AUGMENTATIONS else Transform(load_code(name, "data.augment"), Path(name).name, bgr)


def _try_augmentations(train: Split) -> None:
    if train.task == "custom" and AUGMENTATIONS.keys() & set(map(str, train.augmentations)) and is_dense(train.labels):
        raise InputError("data.augment: crop and flip would move each image away from its target. Leave them out")
    if any(isinstance(step, Transform) for step in train.augmentations):
        train.batch(spread_rows(train, 8), torch.Generator().manual_seed(0))


def _divided(whole: Split, examples: Examples, seed: int) -> tuple[Split, Split]:
    if whole.source is not None:
        raise InputError("A task's own `train` or `evaluate` gets your loaders whole, so give a 'validation' one too")
    if whole.task == "embedding" and whole.labelled:
        parts = map(whole.subset, hold_out_identities(whole.labels, seed))
        train, held = (replace(part, labels=np.unique(part.labels, return_inverse=True)[1]) for part in parts)
    else:
        targets = stratifiable(whole.labels, len(whole)) if whole.task in ("detection", "custom") else whole.labels
        train, held = map(whole.subset, hold_out(examples, targets, seed))
    return train, held


def _doubts(config: DataConfig, examples: Mapping[str, Examples], inputs: Any, task: str) -> tuple[str, ...]:
    train = examples["train"]
    found = [
        f"The feature {name!r} looks like a row id. Leave it out, with data.features."
        for name in row_ids(train.features, inputs)
    ]
    if not train.labelled and not config.unlabelled:
        found.append("The training data has no labels, so training only imitates the original.")
    if task == "embedding" and train.labelled and "validation" in examples:
        both = sorted(set(identity_names(train)) & set(identity_names(examples["validation"])))
        if both:
            found.append(f"Training and validation share identities ({some(both)}), so the score flatters the model.")
    return (*found, *empty_boxes(examples))
