"""Questions, their contexts and their answers: from SQuAD's JSON, or from a table laid out as the hub's copy is."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from automc.config import DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data._nests import objects
from automc.data._split import Split
from automc.data._tokens import Tokenizer
from automc.data.readers._lines import stripped_lines, table_in_memory
from automc.data.readers._table import Table
from automc.data.text._format import TextTargets, label_cells


@dataclass(frozen=True)
class Question:
    """What scoring needs to know of a question, which all its windows share."""

    number: int
    context: str
    answers: tuple[str, ...]
    """Each is right. There is none if the context does not answer it."""


class AnswerTargets(TextTargets):
    """A row for each window of a question's context, whose targets are a dict.

    `question` is its `Question`, `offsets` its tokens' characters in the context, and `span` the first and last token
    of the answer. That is the window's own first token where it does not hold the answer whole.
    """

    description = "each question's answers"
    nested = True
    usual_texts = (("question", "context"),)
    usual_labels = ("answers", "label")

    def read_table(self, path: Path, key: str, config: DataConfig) -> Table:
        if path.suffix.lower() == ".json":
            return _read_squad(path, (*(config.text or self.usual_texts[0]), config.label[0]))
        return super().read_table(path, key, config)

    def encode_split(self, examples: Examples, tokenizer: Tokenizer) -> tuple[dict[str, np.ndarray], Any]:
        asked, contexts = examples.texts
        answers: list[list[tuple[int, str]]] = [[] for _ in asked]
        if examples.labelled:
            answers = [_answers(cell, examples, row) for row, cell in enumerate(label_cells(examples))]
        questions = [Question(row, contexts[row], tuple(text for _, text in each)) for row, each in enumerate(answers)]
        tokens = tokenizer.in_windows(asked, contexts)
        spans = np.zeros((len(tokens.rows), 2), np.int64)
        for window, row in enumerate(tokens.rows):
            if answers[row]:
                spans[window] = _span(tokens.offsets[window], *answers[row][0])
        return tokens.inputs, {"question": objects(questions)[tokens.rows], "offsets": tokens.offsets, "span": spans}

    def groups(self, whole: Split, examples: Examples) -> list[Any] | None:
        """Each window's group. By default, a paragraph's questions stay together."""
        groups = examples.groups or examples.texts[1]
        return [groups[question.number] for question in whole.labels["question"]]


def _answers(cell: Any, examples: Examples, row: int) -> list[tuple[int, str]]:
    """A question's answers: where each starts in the context, and its text."""
    context = examples.texts[1][row]
    try:
        if isinstance(cell, dict):
            stated = list(zip(map(int, cell["answer_start"]), cell["text"], strict=True))
        else:
            stated = [(int(each["answer_start"]), each["text"]) for each in cell]
        # An offset that is wrong, as many in translated sets are, gives way to the text's first place.
        found = [(at if at >= 0 and context.startswith(text, at) else context.find(text), text) for at, text in stated]
    except (KeyError, OverflowError, TypeError, ValueError):
        raise InputError(f"{examples.locate(row)}: answers need `text` and `answer_start`, not {cell!r:.60}") from None
    # Some files mark a question that has no answer with an empty one.
    found = [(at, text) for at, text in found if text.strip()]
    if found and found[0][0] < 0:
        raise InputError(f"{examples.locate(row)}: the answer {found[0][1]!r:.60} is not in the context")
    return found


def _span(offsets: np.ndarray, start: int, text: str) -> tuple[int, int]:
    start, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    context = offsets[offsets[:, 0] >= 0]
    touched = np.flatnonzero((offsets[:, 1] > start) & (offsets[:, 0] < end))
    if not len(touched) or context[0, 0] > start or context[-1, 1] < end:
        return 0, 0
    return touched[0], touched[-1]


def _read_squad(path: Path, names: tuple[str, ...]) -> Table:
    """Reads SQuAD's JSON as a table. `names` are those of the columns of questions, contexts and answers."""
    try:
        paragraphs = [
            each for article in json.loads("\n".join(stripped_lines(path)))["data"] for each in article["paragraphs"]
        ]
        rows = [(each, paragraph["context"]) for paragraph in paragraphs for each in paragraph["qas"]]
        columns = {names[0]: [each["question"] for each, _ in rows], names[1]: [context for _, context in rows]}
        if any(each.get("answers") for each, _ in rows):
            columns[names[2]] = [each.get("answers") for each, _ in rows]
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {error}. For an object on each line, name it .jsonl") from None
    except (KeyError, TypeError) as error:
        raise InputError(
            f"{path} is not laid out as SQuAD is, with data, paragraphs, context, qas and question: {error!r}"
        ) from None
    return table_in_memory(path, columns, [f"question {each.get('id', at)!s:.60}" for at, (each, _) in enumerate(rows)])
