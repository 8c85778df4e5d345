"""The teacher in distillation, with a cache of its outputs."""

from math import prod
from typing import Any, Protocol

import torch
from torch import Tensor

from automc.data import Split

_CACHE_BYTES = 1_000_000_000


class Predictor(Protocol):
    """A model, or its file on a runtime."""

    def predict(self, inputs: Any) -> list[Tensor]: ...


class Teacher:
    """The original model. It gives its outputs, followed by `maps` features."""

    def __init__(self, model: Predictor, split: Split, memory: int = _CACHE_BYTES, maps: int = 0) -> None:
        self.model, self.split = model, split
        order = split.cheapest_order(torch.arange(len(split)))
        shortest, longest = (model.predict(split.batch(row)[0]) for row in (order[:1], order[-1:]))
        self._per_token = [short.shape != long.shape for short, long in zip(shortest, longest, strict=True)]
        # An output with an axis of tokens is stored without padding: one text's tokens after another's.
        self._starts = split.lengths.cumsum(0) - split.lengths
        shapes = [
            (int(split.lengths.sum()), *output.shape[2:]) if per_token else (len(split), *output.shape[1:])
            for output, per_token in zip(longest, self._per_token, strict=True)
        ]
        # Features are large. Outputs such as coordinates need their digits.
        kinds = [output.dtype for output in longest[: len(longest) - maps]] + [torch.bfloat16] * maps
        needed = sum(kind.itemsize * prod(shape) for kind, shape in zip(kinds, shapes, strict=True))
        self.caches = needed <= min(memory, _CACHE_BYTES)
        self.nbytes = needed if self.caches else 0
        self._cache = [torch.empty(shape, dtype=kind) for kind, shape in zip(kinds, shapes, strict=True) if self.caches]
        self._known = torch.zeros(len(split), dtype=torch.bool)

    def cached(self, rows: Tensor) -> list[Tensor]:
        """The outputs for examples without augmentation, padded to the longest of them. Each is computed once."""
        if len(new := rows[~self._known[rows]].unique()):
            places, is_token = self._token_places(new)
            outputs = self.split.answered_by(self.model.predict, new)
            for cache, output, per_token in zip(self._cache, outputs, self._per_token, strict=True):
                if per_token:
                    cache[places] = output[is_token].to(cache.dtype)
                else:
                    cache[new] = output.to(cache.dtype)
            self._known[new] = True
        places, is_token = self._token_places(rows)
        outputs = []
        for cache, per_token in zip(self._cache, self._per_token, strict=True):
            if per_token:
                outputs.append(cache.new_zeros(*is_token.shape, *cache.shape[1:]))
                outputs[-1][is_token] = cache[places]
            else:
                outputs.append(cache.index_select(0, rows))
        return outputs

    def _token_places(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Where the rows' tokens are stored, and which positions of a padded batch they fill."""
        lengths = self.split.lengths[rows, None]
        positions = torch.arange(int(lengths.max()))
        is_token = positions < lengths
        return (self._starts[rows, None] + positions)[is_token], is_token
