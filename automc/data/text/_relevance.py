"""Queries and their passages, with or without relevance."""

from typing import Any

import numpy as np

from automc.core import InputError
from automc.data._examples import Examples
from automc.data._split import Split
from automc.data._tokens import Tokenizer
from automc.data.text._format import TextTargets, label_numbers, numbered


class RelevanceTargets(TextTargets):
    """For each pair of a query and a passage, the query's number and the passage's relevance."""

    description = "each passage's relevance"
    usual_texts = (("query", "passage"), ("query", "document"), ("query", "text"), ("question", "passage"))
    usual_labels = ("label", "relevance", "score")

    def encode_split(self, examples: Examples, tokenizer: Tokenizer) -> tuple[dict[str, np.ndarray], Any]:
        relevance = label_numbers(examples) if examples.labelled else np.zeros(examples.count)
        if relevance.min() < 0:
            raise InputError(f"{examples.locate(int(relevance.argmin()))}: a relevance must be 0 or more")
        return tokenizer(*examples.texts), np.column_stack([numbered(examples.texts[0]), relevance]).astype(np.float32)

    def groups(self, whole: Split, examples: Examples) -> list[Any] | None:
        return examples.groups or examples.texts[0]
