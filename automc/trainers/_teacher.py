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
    """The original model. It gives its outputs, followed by `maps` feature maps."""

    def __init__(self, model: Predictor, split: Split, memory: int = _CACHE_BYTES, maps: int = 0) -> None:
        self.model, self.split = model, split
        outputs = model.predict(split.batch(torch.arange(1))[0])
        # Feature maps are large. Outputs such as coordinates need their digits.
        kinds = [output.dtype for output in outputs[: len(outputs) - maps]] + [torch.bfloat16] * maps
        needed = len(split) * sum(kind.itemsize * output.numel() for kind, output in zip(kinds, outputs, strict=True))
        self.caches = needed <= min(memory, _CACHE_BYTES)
        self.nbytes = needed if self.caches else 0
        rows = len(split) if self.caches else 0
        self._cache = [
            torch.empty(rows, *output.shape[1:], dtype=kind) for kind, output in zip(kinds, outputs, strict=True)
        ]
        self._known = torch.zeros(rows, dtype=torch.bool)

    def cached(self, rows: Tensor) -> list[Tensor]:
        """The outputs for examples without augmentation. Each is computed once."""
        if len(new := rows[~self._known[rows]].unique()):
            for cache, output in zip(self._cache, self.split.answered_by(self.model.predict, new), strict=True):
                cache[new] = output.to(cache.dtype)
            self._known[new] = True
        return [cache[rows] for cache in self._cache]
