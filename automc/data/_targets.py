"""How a task tells `load_data` what its targets are, and the formats that several tasks share."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from automc.config import DataConfig
from automc.core import CustomTask, InputError
from automc.data._augment import AUGMENTATIONS, Batching
from automc.data._examples import Examples
from automc.data._holdout import hold_out, stratifiable
from automc.data._split import Split
from automc.data.encode._inputs import EncodedData, InputSettings, encode_inputs
from automc.data.encode._labels import (
    EncodedLabels,
    are_numbers_out_of_order,
    encode_classes,
    encode_values,
    look_like_classes,
    some,
)
from automc.data.readers._files import read_files
from automc.data.readers._python import read_python
from automc.data.readers._raw_targets import is_dense


class TargetFormat(Batching):
    """How one kind of target is read, encoded, held out and, as `Batching`, ordered and augmented.

    A format whose targets are columns or folder names writes only `encode_labels`. One whose targets are tied to
    places in the input, as boxes are, writes `encode`.
    """

    description = "pairs of (inputs, target)"
    """What data without labels is told to give."""
    nested = False
    """Whether the targets may be any nest of arrays, whose structure is then part of the data's digest."""

    def read_files(self, config: DataConfig) -> dict[str, Examples]:
        """The splits that the config's paths name."""
        return read_files(config)

    def read_python(self, source: Any, name: str, config: DataConfig) -> Examples:
        """One split, from a Dataset, a DataLoader or an iterable."""
        return read_python(source, name, config.unlabelled, None)

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        """The inputs and targets of every split. The labels come first, so that a bad one is reported quickly."""
        labels, classes = no_labels(examples), settings.config.classes or ()
        if labelled := {name: found for name, found in examples.items() if found.labelled}:
            encoded, classes = self.encode_labels(labelled, settings.config)
            labels |= encoded
        return replace(encode_inputs(examples, labels, settings), classes=classes)

    def encode_labels(self, splits: Mapping[str, Examples], config: DataConfig) -> EncodedLabels:
        """The targets of the splits that have labels, with a row for each example, and the outputs' names."""
        raise NotImplementedError

    def hold_out(self, whole: Split, examples: Examples, seed: int) -> tuple[Split, Split]:
        """Divides the training data into a training and a validation split."""
        train, validation = hold_out(examples, self.strata(whole), seed)
        return whole.subset(train), whole.subset(validation)

    def strata(self, whole: Split) -> np.ndarray:
        """What the default split balances: a class, or a row of values, for each example."""
        return stratifiable(whole.labels, len(whole))


@dataclass(frozen=True)
class ClassTargets(TargetFormat):
    """One class for each example, encoded as the index of its output."""

    model_classes: tuple[str, ...] = ()
    """The model's own names for its outputs. They stand for `data.classes` where they cover the data's labels."""

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        encoded = super().encode(examples, settings)
        if settings.config.classes or not are_numbers_out_of_order(encoded.classes):
            return encoded
        warning = (
            f"The classes are sorted as text ({some(encoded.classes)}), as torchvision's ImageFolder does. "
            "If the model's outputs are in numeric order, list them so in data.classes."
        )
        return replace(encoded, warnings=(*encoded.warnings, warning))

    def encode_labels(self, splits: Mapping[str, Examples], config: DataConfig) -> EncodedLabels:
        return encode_classes(splits, config.classes, self.model_classes)

    def strata(self, whole: Split) -> np.ndarray:
        return whole.labels


@dataclass(frozen=True)
class ValueTargets(TargetFormat):
    """A row of numbers for each example, one for each label column."""

    binary: bool = False
    """Whether each must be 0 or 1."""

    def encode_labels(self, splits: Mapping[str, Examples], config: DataConfig) -> EncodedLabels:
        return encode_values(splits, config.classes, self.binary)

    def strata(self, whole: Split) -> np.ndarray:
        return whole.labels


@dataclass(frozen=True)
class RawTargets(TargetFormat):
    """The targets of a user's own task: from Python as they are, and from files as classes or as values."""

    task: CustomTask
    nested = True

    def read_python(self, source: Any, name: str, config: DataConfig) -> Examples:
        return read_python(source, name, config.unlabelled, self.task)

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        encoded = super().encode(examples, settings)
        if AUGMENTATIONS.keys() & set(settings.config.augment) and is_dense(encoded.splits["train"].labels):
            raise InputError("data.augment: crop and flip would move each image away from its target. Leave them out")
        return encoded

    def encode_labels(self, splits: Mapping[str, Examples], config: DataConfig) -> EncodedLabels:
        if raw := {name: found.targets for name, found in splits.items() if found.targets is not None}:
            return raw, config.classes or ()
        if look_like_classes(splits, config.classes):
            return encode_classes(splits, config.classes)
        return encode_values(splits, config.classes, binary=False)


def no_labels(examples: Mapping[str, Examples]) -> dict[str, Any]:
    """An empty row of targets for each example of each split."""
    return {name: np.zeros((found.count, 0), np.float32) for name, found in examples.items()}
