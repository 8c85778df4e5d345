import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils._pytree import tree_leaves, tree_map

from automc.config import DataConfig, load_code
from automc.core import InputError
from automc.data._columns import row_ids
from automc.data._examples import Examples
from automc.data._files import read_files
from automc.data._holdout import hold_out
from automc.data._images import choose_format, decode
from automc.data._labels import encode_labels
from automc.data._memory import require_memory
from automc.data._python import read_python, seeded
from automc.data._split import Split
from automc.data._tokens import Tokenizer, TokenSplit, median_length

_NAMES = ("train", "validation", "test")
_BYTES_FOR_A_TOKEN = 48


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


def load_data(
    config: DataConfig,
    seed: int,
    given: Mapping[str, Any] | None = None,
    task: str = "classification",
    image_defaults: Mapping[str, Any] | None = None,
    tokenizer: Tokenizer | None = None,
) -> Data:
    """Read, check and decode every split. `given` holds Datasets or DataLoaders, to use in place of the config's."""
    examples = _read(config, seed, given)
    for name, found in examples.items():
        if not found.count:
            raise InputError(f"The {name} data holds no examples")
        if not (found.labels or config.unlabelled or (name == "train" and "validation" in examples)):
            raise InputError(f"The {name} data has no labels. Give pairs of (inputs, target), or set data.label=none")
    labels, classes = encode_labels(examples, task, config.classes)
    if tokenizer:
        splits, preprocessing = _from_texts(config, examples, labels, tokenizer)
    elif all(found.pictures for found in examples.values()):
        config = config.model_copy(update={"image": config.image.with_defaults(image_defaults or {})})
        splits, preprocessing = _from_pictures(config, examples, labels)
    else:
        splits, preprocessing = _from_arrays(config, examples, labels)

    default_split = "validation" not in splits
    if default_split:
        whole = splits["train"]
        splits["train"], splits["validation"] = map(whole.subset, hold_out(examples["train"], whole.labels, seed))
    digest = _digest(splits, (classes, preprocessing, config.augment, config.image.size))
    warnings = _doubts(config, examples["train"])
    return Data(
        splits["train"],
        splits["validation"],
        splits.get("test"),
        classes,
        default_split,
        preprocessing,
        digest,
        warnings,
    )


def _doubts(config: DataConfig, train: Examples) -> tuple[str, ...]:
    found = [f"The feature {name!r} looks like a row id. Leave it out, with data.features." for name in row_ids(train)]
    if not train.labels and not config.unlabelled:
        found.append("The training data has no labels, so training only imitates the original.")
    return tuple(found)


def _read(config: DataConfig, seed: int, given: Mapping[str, Any] | None) -> dict[str, Examples]:
    if given is not None:
        return _read_given(given, config, seed, "data")
    if config.source is not None:
        load = load_code(config.source, "data.source")
        try:
            with seeded(seed):
                loaded = load()
        except Exception as error:
            raise InputError(f"data.source failed: {type(error).__name__}: {error}") from error
        return _read_given(loaded, config, seed, "What data.source returns")
    if config.train is None:
        raise InputError("There is no training data: set data.train or data.source")
    return read_files(config)


def _read_given(given: object, config: DataConfig, seed: int, what: str) -> dict[str, Examples]:
    if not isinstance(given, Mapping) or given.get("train") is None or not set(given) <= set(_NAMES):
        found = f"has {list(given)}" if isinstance(given, Mapping) else f"is a {type(given).__name__}"
        raise InputError(f"{what} must be a dict with 'train', and optionally 'validation' and 'test', but it {found}")
    if config.features or config.text or config.group:
        raise InputError("data.features, data.text and data.group name columns, which data from Python does not have")
    examples = {}
    for offset, name in enumerate(_NAMES):
        if given.get(name) is not None:
            # A seed each, or a dataset that generates its examples would give every split the same ones.
            with seeded(seed + 1 + offset):
                examples[name] = read_python(given[name], name, config.unlabelled)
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


def _from_texts(
    config: DataConfig, examples: Mapping[str, Examples], labels: Mapping[str, np.ndarray], tokenizer: Tokenizer
) -> tuple[dict[str, Split], dict[str, Any]]:
    # No text has many more tokens than characters.
    longest = sum(len(max(column, key=len)) for column in examples["train"].texts)
    tokens = examples["train"].count * min(longest, tokenizer.max_length)
    require_memory(_BYTES_FOR_A_TOKEN * tokens, "Use fewer rows, or a lower data.max_length.")
    arrays = {name: tokenizer(*found.texts) for name, found in examples.items()}
    length = min(median_length(arrays.get("validation", arrays["train"])), arrays["train"]["attention_mask"].shape[1])
    splits: dict[str, Split] = {
        name: TokenSplit(arrays[name], labels[name], config.augment, length=length) for name in examples
    }
    return splits, {"text": list(config.text), "max_length": tokenizer.max_length}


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
    features = examples["train"].features
    return splits, {"features": list(features), "dtype": "float32"} if features else {}


def _digest(splits: Mapping[str, Split], settings: object) -> str:
    digest = hashlib.sha256(repr(settings).encode())
    for name, split in sorted(splits.items()):
        digest.update(repr((name, tree_map(lambda array: (array.shape, array.dtype.str), split.arrays))).encode())
        for array in (split.labels, *tree_leaves(split.arrays)):
            digest.update(np.ascontiguousarray(array).reshape(-1).data)
    return digest.hexdigest()
