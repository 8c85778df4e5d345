"""Finds each split's reader."""

from collections.abc import Mapping
from typing import Any

from automc.config import DataConfig, load_code
from automc.core import CustomTask, InputError
from automc.data._annotated import read_annotated
from automc.data._examples import Examples
from automc.data._files import read_files
from automc.data._python import read_python
from automc.data._python_boxes import read_python_boxes
from automc.data._seeding import seeded

_NAMES = ("train", "validation", "test")


def read_examples(
    config: DataConfig, seed: int, given: Mapping[str, Any] | None, task: str, custom: CustomTask | None
) -> dict[str, Examples]:
    if given is not None:
        examples = _read_given(given, "data", config, seed, task, custom)
    elif config.source is not None:
        examples = _read_given(_called(config.source, seed), "What data.source returns", config, seed, task, custom)
    elif config.train is None:
        raise InputError("There is no training data: set data.train or data.source")
    else:
        examples = read_annotated(config) if task == "detection" else read_files(config)
    for name, found in examples.items():
        if not found.count:
            raise InputError(f"The {name} data holds no examples")
        if not (found.labelled or config.unlabelled or (name == "train" and "validation" in examples)):
            wanted = "annotations" if task == "detection" else "pairs of (inputs, target)"
            raise InputError(f"The {name} data has no labels. Give {wanted}, or set data.label=none")
        if found.annotations and not any(each.boxes for each in found.annotations):
            raise InputError(f"The {name} data has no boxes")
    return examples


def _called(source: str, seed: int) -> object:
    load = load_code(source, "data.source")
    try:
        with seeded(seed):
            return load()
    except Exception as error:
        raise InputError(f"data.source failed: {type(error).__name__}: {error}") from error


def _read_given(
    given: object, what: str, config: DataConfig, seed: int, task: str, custom: CustomTask | None
) -> dict[str, Examples]:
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
                if task == "detection":
                    examples[name] = read_python_boxes(given[name], name, config.unlabelled)
                else:
                    examples[name] = read_python(given[name], name, config.unlabelled, custom)
    return examples
