"""The teacher in distillation, with a cache of its outputs."""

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
        # Features are large. Outputs such as coordinates need their digits.
        kinds = [output.dtype for output in longest[: len(longest) - maps]] + [torch.bfloat16] * maps
        needed = len(split) * sum(kind.itemsize * output.numel() for kind, output in zip(kinds, longest, strict=True))
        self.caches = needed <= min(memory, _CACHE_BYTES)
        self.nbytes = needed if self.caches else 0
        rows = len(split) if self.caches else 0
        self._cache = [
            torch.empty(rows, *output.shape[1:], dtype=kind) for kind, output in zip(kinds, longest, strict=True)
        ]
        self._known = torch.zeros(rows, dtype=torch.bool)

    def cached(self, rows: Tensor, inputs: Any) -> list[Tensor]:
        """The outputs for examples without augmentation, as long as the batch `inputs`. Each is computed once."""
        if len(new := rows[~self._known[rows]].unique()):
            for cache, output in zip(self._cache, self.split.answered_by(self._padded, new), strict=True):
                cache[new] = output.to(cache.dtype)
            self._known[new] = True
        return [
            (cache[:, : inputs["attention_mask"].shape[1]] if per_token else cache).index_select(0, rows)
            for cache, per_token in zip(self._cache, self._per_token, strict=True)
        ]

    def _padded(self, inputs: Any) -> list[Tensor]:
        outputs = self.model.predict(inputs)
        for at, cache in enumerate(self._cache):
            if self._per_token[at]:
                padded = outputs[at].new_zeros(len(outputs[at]), *cache.shape[1:])
                padded[:, : outputs[at].shape[1]] = outputs[at]
                outputs[at] = padded
        return outputs
