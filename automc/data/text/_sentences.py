"""Sentences to embed: plain ones, or pairs with a score."""

from pathlib import Path
from typing import Any

import numpy as np

from automc.config import DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data._split import Split
from automc.data._tokens import Tokenizer
from automc.data.readers._lines import read_lines
from automc.data.readers._table import Table
from automc.data.text._format import TextTargets, label_numbers, numbered, without_targets


class SentenceTargets(TextTargets):
    """A row for each sentence. A scored pair is two rows in turn, each with the score and its sentence's number."""

    description = "a score for each pair"
    usual_texts = (("sentence1", "sentence2"), ("text",), ("sentence",))
    usual_labels = ("label", "score")

    def read_table(self, path: Path, key: str, config: DataConfig) -> Table:
        # Plain sentences may train a model that pairs score. Each is then read twice, and kept once.
        if path.suffix.lower() == ".txt" and config.text:
            return read_lines(path, config.text)
        return super().read_table(path, key, config)

    def encode_split(self, examples: Examples, tokenizer: Tokenizer) -> tuple[dict[str, np.ndarray], Any]:
        sentences = [sentence for row in zip(*examples.texts, strict=True) for sentence in row]
        if not examples.labelled:
            sentences = list(dict.fromkeys(sentences))
            return tokenizer(sentences), np.zeros((len(sentences), 0), np.float32)
        scores = label_numbers(examples).repeat(2)
        return tokenizer(sentences), np.column_stack([scores, numbered(sentences)]).astype(np.float32)

    def groups(self, whole: Split, examples: Examples) -> list[Any] | None:
        if examples.labelled:
            return [group for group in examples.groups or range(examples.count) for _ in range(2)]
        if examples.groups is None:
            return None
        first_group: dict[str, Any] = {}
        for group, *row in zip(examples.groups, *examples.texts, strict=True):
            for sentence in row:
                first_group.setdefault(sentence, group)
        return list(first_group.values())

    def for_training(self, split: Split, examples: Examples) -> Split:
        """Training imitates the original on each sentence once. The pairs' scores only judge it."""
        if split.labelled:
            split = split.subset(np.unique(split.labels[:, 1], return_index=True)[1])
        return without_targets(split)

    def hold_out(self, whole: Split, examples: Examples, seed: int) -> tuple[Split, Split]:
        train, validation = super().hold_out(whole, examples, seed)
        if not examples.labelled:
            return train, validation
        # A sentence may be in several pairs, and none that is scored may be trained on.
        unseen = np.flatnonzero(~np.isin(whole.labels[:, 1], validation.labels[:, 1]))
        if not len(unseen):
            raise InputError("The validation share holds every sentence of the training data. Give data.validation")
        return self.for_training(whole.subset(unseen), examples), validation
