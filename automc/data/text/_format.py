"""What the formats of text tasks share."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from automc.config import DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data._holdout import hold_out
from automc.data._split import Split
from automc.data._targets import TargetFormat
from automc.data._tokens import Tokenizer, require_memory_for_tokens, token_splits
from automc.data.encode._inputs import EncodedData, InputSettings
from automc.data.readers._cells import numbers
from automc.data.readers._files import read_files, read_table
from automc.data.readers._lines import read_lines
from automc.data.readers._table import Table


class TextTargets(TargetFormat):
    """Targets that say how the texts are laid out, as well as what is right.

    Scoring needs the layout even without labels, so only the training split is then left with no targets.
    """

    usual_texts: ClassVar[tuple[tuple[str, ...], ...]] = (("text",), ("sentence",))
    """The defaults for `data.text`, of which the first that a table has is taken."""
    usual_labels: ClassVar[tuple[str, ...]] = ("label",)
    """The same, for `data.label`."""

    def read_table(self, path: Path, key: str, config: DataConfig) -> Table:
        if path.suffix.lower() == ".txt" and not config.text:
            return read_lines(path, ("text",))
        return read_table(path, key, config)

    def read_files(self, config: DataConfig) -> dict[str, Examples]:
        if config.text and len(config.text) not in map(len, self.usual_texts):
            raise InputError(f"data.text: this task takes {len(self.usual_texts[0])} column(s), not {len(config.text)}")
        return read_files(config, self.read_table)

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        tokenizer, config = settings.tokenizer, settings.config
        if tokenizer is None:
            raise InputError("This task reads texts from files. Set data.train, and an `hf:` model or data.tokenizer")
        require_memory_for_tokens(examples["train"].texts, tokenizer)
        arrays, labels = {}, {}
        for name, found in examples.items():
            arrays[name], labels[name] = self.encode_split(found, tokenizer)
        splits = token_splits(arrays, labels)
        if "validation" in splits:
            splits["train"] = self.for_training(splits["train"], examples["train"])
        return EncodedData(splits, {"text": list(config.text), "max_length": tokenizer.max_length})

    def encode_split(self, examples: Examples, tokenizer: Tokenizer) -> tuple[dict[str, np.ndarray], Any]:
        """The model's inputs and the targets, which may have more rows than the examples."""
        raise NotImplementedError

    def groups(self, whole: Split, examples: Examples) -> list[Any] | None:
        """For each row, what keeps it on one side of the default split with others."""
        return examples.groups

    def for_training(self, split: Split, examples: Examples) -> Split:
        return split if examples.labelled else without_targets(split)

    def hold_out(self, whole: Split, examples: Examples, seed: int) -> tuple[Split, Split]:
        groups = self.groups(whole, examples)
        if len(set(map(str, groups or range(len(whole))))) < 2:
            raise InputError("The training data is too small to set a validation share aside. Give data.validation")
        rows = replace(examples, count=len(whole), groups=groups)
        train, validation = hold_out(rows, np.zeros((len(whole), 0)), seed)
        return self.for_training(whole.subset(train), examples), whole.subset(validation)


def without_targets(split: Split) -> Split:
    return replace(split, labels=np.zeros((len(split), 0), np.float32))


def label_cells(examples: Examples) -> list[Any]:
    if len(examples.labels) > 1:
        raise InputError(f"data.label matches {len(examples.labels)} columns. Name one")
    return next(iter(examples.labels.values()))


def label_numbers(examples: Examples) -> np.ndarray:
    return numbers(label_cells(examples), examples.locate, f"the label {next(iter(examples.labels))!r}")


def numbered(values: list[str]) -> np.ndarray:
    """Equal values get the same number, in the order in which they first come."""
    known: dict[str, int] = {}
    return np.array([known.setdefault(value, len(known)) for value in values])
