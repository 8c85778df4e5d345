"""Words and their tags: from CoNLL, from a table with lists of both, or from plain text."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate, groupby, islice
from pathlib import Path
from typing import Any, Self
from unicodedata import category

import numpy as np

from automc.config import DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data._tokens import Tokenizer
from automc.data.encode._inputs import EncodedData, InputSettings
from automc.data.encode._labels import some
from automc.data.readers._lines import stripped_lines, table_in_memory
from automc.data.readers._table import Table
from automc.data.text._format import TextTargets, label_cells

UNTAGGED = -100
"""The target of every token but a word's first. PyTorch's losses pass over it."""

_CONLL_SUFFIXES = (".conll", ".iob", ".iob2", ".bio")
# CoNLL-2003's own files end in .txt, or in .train, .testa and .testb.
_PERHAPS_CONLL_SUFFIXES = (".txt", ".tsv", ".train", ".dev", ".test", ".testa", ".testb")
_COMMENTS = ("# id", "# sent_id", "# text", "# newdoc")
_LINES_TO_JUDGE_BY, _TAGGED_SHARE = 100, 0.9
_TAG = re.compile(r"O|[BIESLU]-\S+")
# Thai, Lao, kana and Chinese characters.
_UNSPACED_SCRIPTS = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"


class Words(str):
    """A text that came as a list of words. It is tokenized whole, as it will be when the model is served."""

    spans: list[tuple[int, int]]

    @classmethod
    def joining(cls, words: Sequence[str]) -> Self:
        text = cls(" ".join(words))
        starts = accumulate((len(word) + 1 for word in words), initial=0)
        text.spans = [(start, start + len(word)) for start, word in zip(starts, words, strict=False)]
        return text


@dataclass(frozen=True)
class TagTargets(TextTargets):
    """For each token that begins a word, the output of the word's tag. Without labels, 0."""

    tags: tuple[str, ...] = ()
    """In the order of the model's outputs."""

    description = "a tag for each word"
    usual_texts = (("tokens",), ("words",), ("text",), ("sentence",))
    usual_labels = ("tags", "ner_tags", "labels", "label")

    @property
    def _are_named(self) -> bool:
        return not all(tag.startswith("LABEL_") for tag in self.tags)

    def read_table(self, path: Path, key: str, config: DataConfig) -> Table:
        suffix = path.suffix.lower()
        if suffix in _CONLL_SUFFIXES or (suffix in _PERHAPS_CONLL_SUFFIXES and self._is_conll(path)):
            return _read_conll(path, config.text[0] if config.text else "tokens", config.label[0])
        table = super().read_table(path, key, config)
        words = table.columns_named(config.text[0]) if config.text else []
        # A data set and a model seldom number the same tags alike.
        converters: dict[str, Callable[[Any], Any]] = {
            name: partial(_as_tags, dict(enumerate(tags))) for name, tags in table.tag_names.items() if self._are_named
        }
        converters |= dict.fromkeys(words, _as_words)

        def chunks(wanted: Sequence[str]) -> Iterator[Sequence[Any]]:
            for chunk in table.chunks(wanted):
                named = zip(wanted, chunk, strict=True)
                yield [list(map(converters[name], cells)) if name in converters else cells for name, cells in named]

        return replace(table, chunks=chunks)

    def _is_conll(self, path: Path) -> bool:
        """A few lines without a tag do not make it plain text. They are reported when it is read."""
        rows = list(islice((row for _, row in _conll_rows(path) if row), _LINES_TO_JUDGE_BY))
        tagged = [row for row in rows if len(row) > 1 and (row[-1] in self.tags or _TAG.fullmatch(row[-1]))]
        return len(tagged) >= _TAGGED_SHARE * len(rows)

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        encoded = replace(super().encode(examples, settings), classes=self.tags)
        if self._are_named:
            return encoded
        warning = (
            "The model's tags have no names, so every word counts as an entity, and the score hides those that are "
            "lost. List the tags in the order of its outputs in data.classes."
        )
        return replace(encoded, warnings=(*encoded.warnings, warning))

    def encode_split(self, examples: Examples, tokenizer: Tokenizer) -> tuple[dict[str, np.ndarray], Any]:
        (texts,) = examples.texts
        spans = [_word_spans(text, examples.labelled) for text in texts]
        tags = self._outputs(examples, spans) if examples.labelled else [np.zeros(len(each), int) for each in spans]
        tokens = tokenizer.with_offsets(texts)
        targets = np.full(tokens.offsets.shape[:2], UNTAGGED)
        for row, words in enumerate(spans):
            places = np.flatnonzero(tokens.offsets[row, :, 0] >= 0)
            first, kept = _first_pieces(tokens.offsets[row, places], words)
            targets[row, places[first[kept]]] = tags[row][kept]
        return tokens.inputs, targets

    def _outputs(self, examples: Examples, spans: list[np.ndarray]) -> list[np.ndarray]:
        """The tags' output indices. A whole number is an output's index."""
        outputs = {str(at): at for at in range(len(self.tags))} | {tag: at for at, tag in enumerate(self.tags)}
        found = []
        for row, (cell, words) in enumerate(zip(label_cells(examples), spans, strict=True)):
            tags = cell.split() if isinstance(cell, str) else cell
            if not isinstance(tags, list) or len(tags) != len(words):
                raise InputError(f"{examples.locate(row)}: {len(words)} words need as many tags, not {cell!r:.60}")
            if unknown := [tag for tag in tags if str(tag) not in outputs]:
                raise InputError(
                    f"{examples.locate(row)}: the tag {unknown[0]!r:.60} is not one of the model's "
                    f"({some(self.tags)}). List the tags in the order of its outputs in data.classes, or set "
                    "data.label=none to score against its own answers"
                )
            found.append(np.array([outputs[str(tag)] for tag in tags]))
        return found


def _as_words(cell: Any) -> Any:
    is_words = isinstance(cell, list) and all(isinstance(word, str) for word in cell)
    return Words.joining(cell) if is_words else cell


def _as_tags(names: Mapping[int, str], cell: Any) -> Any:
    return [names.get(tag, tag) if isinstance(tag, int) else tag for tag in cell] if isinstance(cell, list) else cell


def _word_spans(text: str, tagged: bool) -> np.ndarray:
    """Tags go with what spaces divide. In plain text, punctuation stands apart too."""
    if isinstance(text, Words):
        return np.array(text.spans)
    return np.array([word.span() for word in re.finditer(r"\S+" if tagged else _plain_word(), text)])


@cache
def _plain_word() -> re.Pattern[str]:
    """Accents and vowel signs stay in their word. In a script without spaces, each character is one."""
    marks = "".join(each for each in map(chr, range(0x10000)) if category(each).startswith("M"))
    return re.compile(rf"[^\W{_UNSPACED_SCRIPTS}](?:[^\W{_UNSPACED_SCRIPTS}]|[{marks}])*|\S")


def _first_pieces(pieces: np.ndarray, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each word, the place of its first piece, and whether it has one. Both are given as spans of the text."""
    starts, ends = pieces.T
    # A word has no piece if it is beyond data.max_length, or if the tokenizer drops all its characters.
    kept = np.append(starts, np.iinfo(starts.dtype).max)[ends.searchsorted(words[:, 0], side="right")] < words[:, 1]
    # The space before a word may be a piece of its own, as with RoBERTa and DeBERTa, and taggers learn the tag there.
    return ends.searchsorted(np.maximum(words[:, 0] - 1, np.r_[-1, words[:-1, 1]]), side="right"), kept


def _fields(line: str) -> list[str]:
    return line.split("\t") if "\t" in line else [field for field in line.split(" ") if field]


def _conll_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is no comment. One between sentences has none."""
    for number, line in enumerate(stripped_lines(path), 1):
        if not line.startswith(_COMMENTS):
            yield number, [] if line.startswith("-DOCSTART-") else _fields(line)


def _is_numbered(sentence: list[tuple[int, list[str]]]) -> bool:
    """Whether the first of three or more fields counts the words, from 0 or from 1."""
    numbers = [row[0] for _, row in sentence if len(row) > 2]
    return any(numbers == [str(start + at) for at in range(len(sentence))] for start in (0, 1))


def _read_conll(path: Path, text: str, label: str) -> Table:
    """A word on each line with its tag last, and an empty line after each sentence."""
    sentences = [list(rows) for filled, rows in groupby(_conll_rows(path), lambda line: bool(line[1])) if filled]
    word = 1 if all(map(_is_numbered, sentences)) else 0
    columns: dict[str, list[Any]] = {text: [Words.joining([row[word] for _, row in each]) for each in sentences]}
    if any(len(row) > 1 for each in sentences for _, row in each):
        columns[label] = [[row[-1] if len(row) > 1 else "" for _, row in each] for each in sentences]
    return table_in_memory(path, columns, [f"the sentence from line {each[0][0]}" for each in sentences])
