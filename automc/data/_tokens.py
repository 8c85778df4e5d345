"""Tokenized text. It is stored padded, and only a training batch ever holds any of the padding."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from automc.core import Tokens
from automc.data._augment import ALL
from automc.data._nests import take
from automc.data._split import Split, spread_rows
from automc.data.storage._store import require_memory

_TOKENS_IN_A_CHUNK = 1024
_BYTES_FOR_A_TOKEN = 48
# In a mixed text, as shares of its tokens. Each text draws its own, up to these.
_LONGEST_SPAN, _MOST_DRAWN = 0.5, 0.3


class Tokenizer(Protocol):
    """Turns texts into a model's inputs, which are padded on the right. `attention_mask` is one of them."""

    max_length: int

    def __call__(self, *columns: list[str]) -> dict[str, np.ndarray]:
        """The inputs for texts, or for pairs."""

    def with_offsets(self, texts: list[str]) -> Tokens:
        """A row for each text."""

    def in_windows(self, questions: list[str], contexts: list[str]) -> Tokens:
        """For each question, as many overlapping windows as cover its context."""


@dataclass(frozen=True, eq=False, repr=False)
class TokenSplit(Split):
    """A split of tokenized texts, whose inputs are a dict with an `attention_mask`."""

    length: int = 0
    """The tokens in each example of a sample, and so the length at which files are timed."""

    @property
    def can_mix(self) -> bool:
        return True

    @cached_property
    def lengths(self) -> Tensor:
        return torch.from_numpy(self.arrays["attention_mask"].sum(1))

    def batch(
        self, rows: Tensor, augment: torch.Generator | None = None, places: Tensor | slice = ALL
    ) -> tuple[Any, Any]:
        inputs, targets = super().batch(rows[places])
        return self.trimmed(inputs), targets

    def mixup(self, rows: Tensor, generator: torch.Generator, places: Tensor | slice = ALL) -> tuple[Any, Any]:
        """New texts, without labels: a span of each comes from its neighbour, and some tokens from the vocabulary.

        After CutMix (Yun et al., 2019) and the word replacement of Tang et al. (2019). Drawing from the whole
        vocabulary shows a student the words that its data lacks. The first token and the separators stay.
        """
        inputs, _ = self.batch(rows)
        ids, lengths = inputs["input_ids"], self.lengths[rows, None]
        positions = torch.arange(ids.shape[1])
        is_word = (positions > 0) & (positions < lengths) & (ids != ids.gather(1, lengths - 1))
        start, span, noise = torch.rand(3, len(rows), 1, generator=generator)
        in_span = (positions / lengths - start) % 1 < span * _LONGEST_SPAN
        ids = ids.where(~(in_span & is_word & is_word.roll(1, 0)), ids.roll(1, 0))
        is_drawn = is_word & (torch.rand(ids.shape, generator=generator) < noise * _MOST_DRAWN)
        ids = ids.where(~is_drawn, torch.randint(self._highest_id + 1, ids.shape, generator=generator, dtype=ids.dtype))
        return take((inputs | {"input_ids": ids}, torch.empty(len(rows), 0)), places)

    def sample(self, count: int) -> tuple[Any, Any]:
        """Texts of `length` tokens with no padding, which calibration and refits would otherwise fit.

        Where too few have just that length, longer ones are cut, and failing those, shorter ones repeat their tokens.
        """
        rows = spread_rows(self, len(self))
        excess = self.lengths[rows] - self.length
        order = excess.where(excess >= 0, excess.max().abs() - excess).argsort(stable=True)
        rows = rows[order[: max(int((excess >= 0).sum()), (len(rows) + 1) // 2)]]
        rows = rows[torch.arange(count) % len(rows)]
        inputs, targets = super().batch(rows)
        last = self.lengths[rows, None] - 1
        # The last token is usually a separator, which the model expects.
        places = torch.cat([torch.arange(self.length - 1) % last.clamp_min(1), last], 1)
        return {name: tensor.gather(1, places) for name, tensor in inputs.items()}, targets

    def trimmed(self, inputs: Any) -> Any:
        longest = int(inputs["attention_mask"].sum(1).max())
        return {name: with_length(tensor, longest).contiguous() for name, tensor in inputs.items()}

    def cheapest_order(self, rows: Tensor) -> Tensor:
        return self.lengths[rows].argsort(stable=True)

    def chunks(self, rows: Tensor | None = None) -> Iterator[tuple[Tensor, Any, Any]]:
        """The texts in chunks, each of one length."""
        rows = torch.arange(len(self)) if rows is None else rows
        lengths, counts = self.lengths[rows].unique(return_counts=True)
        for length, alike in zip(lengths.tolist(), self.cheapest_order(rows).split(counts.tolist()), strict=True):
            for places in alike.split(max(_TOKENS_IN_A_CHUNK // length, 2)):
                yield places, *self.batch(rows[places])

    def collect(self, compute: Callable[[Any, Any], list[Tensor]], rows: Tensor | None = None) -> list[Tensor]:
        """Results with an axis of tokens are padded with zeros to the longest."""
        chunks = [(places, compute(inputs, targets)) for places, inputs, targets in self.chunks(rows)]
        order = torch.cat([places for places, _ in chunks]).argsort()
        return [_joined(parts)[order] for parts in zip(*(found for _, found in chunks), strict=True)]

    @cached_property
    def _highest_id(self) -> int:
        return int(self.arrays["input_ids"].max())


def token_splits(arrays: Mapping[str, dict[str, np.ndarray]], labels: Mapping[str, Any]) -> dict[str, Split]:
    """The splits of tokenized texts. Each is sampled at the median length of the texts that are scored."""
    median = int(np.median(arrays.get("validation", arrays["train"])["attention_mask"].sum(1)))
    length = min(median, arrays["train"]["attention_mask"].shape[1])
    return {name: TokenSplit(arrays[name], labels[name], length=length) for name in arrays}


def require_memory_for_tokens(columns: Sequence[list[str]], tokenizer: Tokenizer) -> None:
    # No text has many more tokens than characters.
    longest = min(sum(len(max(column, key=len)) for column in columns), tokenizer.max_length)
    require_memory(_BYTES_FOR_A_TOKEN * len(columns[0]) * longest, "Use fewer rows, or a lower data.max_length.")


def with_length(tensor: Tensor, length: int, fill: float = 0) -> Tensor:
    """Cut or padded along its second axis, which is that of tokens."""
    return functional.pad(tensor, (*(0, 0) * (tensor.ndim - 2), 0, length - tensor.shape[1]), value=fill)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    if len({part.shape[1:] for part in parts}) == 1:
        return torch.cat(list(parts))
    longest = max(part.shape[1] for part in parts)
    return torch.cat([with_length(part, longest) for part in parts])
