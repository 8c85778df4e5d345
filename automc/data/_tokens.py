"""Tokenized text. It is stored padded, and each batch is cut to its longest example."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from automc.data._split import Split, spread_rows

_TEXTS_IN_A_CHUNK = 16


class Tokenizer(Protocol):
    """Turns texts into a model's inputs."""

    max_length: int

    def __call__(self, *columns: list[str]) -> dict[str, np.ndarray]:
        """The model's inputs, padded on the right. `attention_mask` is one of them."""


@dataclass(frozen=True, eq=False, repr=False)
class TokenSplit(Split):
    """A split of tokenized texts, whose inputs are a dict with an `attention_mask`."""

    length: int = 0
    """The tokens in each example of a sample, and so the length at which files are timed."""

    def batch(self, rows: Tensor, augment: torch.Generator | None = None) -> tuple[Any, Any]:
        inputs, targets = super().batch(rows)
        return self.trimmed(inputs), targets

    def sample(self, count: int) -> tuple[Any, Any]:
        """The longest texts that fit, since a refit would otherwise fit the padding."""
        rows = spread_rows(self, len(self))
        rows = rows[self._lengths[rows] <= max(self.length, int(self._lengths[rows].min()))]
        rows = rows[self._lengths[rows].argsort(descending=True, stable=True)]
        inputs, targets = super().batch(rows[torch.arange(count) % len(rows)])
        return _cut(inputs, self.length), targets

    def trimmed(self, inputs: Any) -> Any:
        return _cut(inputs, int(inputs["attention_mask"].sum(1).max()))

    def cheapest_order(self, rows: Tensor) -> Tensor:
        return self._lengths[rows].argsort(stable=True)

    def _chunk_size(self) -> int:
        return _TEXTS_IN_A_CHUNK

    @cached_property
    def _lengths(self) -> Tensor:
        return torch.from_numpy(self.arrays["attention_mask"].sum(1))


def median_length(arrays: dict[str, np.ndarray]) -> int:
    return int(np.median(arrays["attention_mask"].sum(1)))


def _cut(inputs: dict[str, Tensor], length: int) -> dict[str, Tensor]:
    """Cut, or padded with zeros, to `length` tokens."""
    return {name: functional.pad(tensor, (0, length - tensor.shape[1])).contiguous() for name, tensor in inputs.items()}
