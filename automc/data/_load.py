import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves, tree_map

from automc.config import DataConfig, load_code
from automc.core import InputError
from automc.data._examples import Examples
from automc.data._files import read_files
from automc.data._holdout import hold_out
from automc.data._images import choose_format, decode
from automc.data._labels import encode_labels
from automc.data._python import read_python, seeded
from automc.data._split import Split

_NAMES = ("train", "validation", "test")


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
    """How a picture becomes the model's input; empty where the user's own code made the tensors."""
    digest: str
    """Changes with any example, label or transform, and not with where the files lie."""


def load_data(config: DataConfig, seed: int, given: Mapping[str, Any] | None = None) -> Data:
    """Read, check and decode every split. `given` holds Datasets or DataLoaders, to use in place of the config's."""
    examples = _read(config, seed, given)
    for name, found in examples.items():
        if not found.labels:
            raise InputError(f"The {name} data holds no examples")
    labels, classes = encode_labels(examples, config.classes)
    build = _from_pictures if all(found.pictures for found in examples.values()) else _from_arrays
    splits, preprocessing = build(config, examples, labels)

    default_split = "validation" not in splits
    if default_split:
        whole = splits["train"]
        splits["train"], splits["validation"] = map(whole.subset, hold_out(whole.labels, seed))
    digest = _digest(splits, (classes, preprocessing, config.augment, config.image.size))
    return Data(
        splits["train"], splits["validation"], splits.get("test"), classes, default_split, preprocessing, digest
    )


def _read(config: DataConfig, seed: int, given: Mapping[str, Any] | None) -> dict[str, Examples]:
    if given is not None:
        return _read_given(given, seed, "data")
    if config.source is not None:
        load = load_code(config.source, "data.source")
        try:
            with seeded(seed):
                loaded = load()
        except Exception as error:
            raise InputError(f"data.source failed: {type(error).__name__}: {error}") from error
        return _read_given(loaded, seed, "What data.source returns")
    if config.train is None:
        raise InputError("There is no training data: set data.train or data.source")
    patterns = zip(_NAMES, (config.train, config.validation, config.test), strict=True)
    return {name: read_files(pattern, config.label, f"data.{name}") for name, pattern in patterns if pattern}


def _read_given(given: object, seed: int, what: str) -> dict[str, Examples]:
    if not isinstance(given, Mapping) or given.get("train") is None or not set(given) <= set(_NAMES):
        found = f"has {list(given)}" if isinstance(given, Mapping) else f"is a {type(given).__name__}"
        raise InputError(f"{what} must be a dict with 'train', and optionally 'validation' and 'test', but it {found}")
    examples = {}
    for offset, name in enumerate(_NAMES):
        if given.get(name) is not None:
            # A seed each, or a dataset that generates its examples would give every split the same ones.
            with seeded(seed + 1 + offset):
                examples[name] = read_python(given[name], name)
    return examples


def _from_pictures(
    config: DataConfig, examples: Mapping[str, Examples], labels: Mapping[str, np.ndarray]
) -> tuple[dict[str, Split], dict[str, Any]]:
    form = choose_format(config.image, examples)
    splits = {
        name: Split(decode(found, form), labels[name], config.augment, (form.mean, form.std))
        for name, found in examples.items()
    }
    return splits, form.describe()


def _from_arrays(
    config: DataConfig, examples: Mapping[str, Examples], labels: Mapping[str, np.ndarray]
) -> tuple[dict[str, Split], dict[str, Any]]:
    if any(found.pictures for found in examples.values()):
        raise InputError("Some splits hold PIL images and others tensors. Give them all the same transform")
    for key in ("mean", "std", "channels"):
        if getattr(config.image, key) is not None:
            raise InputError(f"data.image.{key} is for image files and PIL images; tensors are used as they are")
    splits = {
        name: Split(found.arrays, labels[name], config.augment, size=config.image.size)
        for name, found in examples.items()
    }
    return splits, {}


def _digest(splits: Mapping[str, Split], settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for name, split in sorted(splits.items()):
        digest.update(repr((name, tree_map(lambda array: (array.shape, array.dtype.str), split.arrays))).encode())
        for array in (split.labels, *tree_leaves(split.arrays)):
            digest.update(array.data)
    return digest.hexdigest()
