from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from automc.data import Split
from automc.trainers import Predictor

_CHUNK_BYTES = 16_000_000


def predict(session: Predictor, split: Split, rows: Tensor | None = None) -> list[Tensor]:
    """A model's outputs for some rows of a split, or for all."""
    rows = torch.arange(len(split)) if rows is None else rows
    example: Any = split.batch(rows[:1])[0]
    chunk = max(16, _CHUNK_BYTES // sum(tensor.nbytes for tensor in tree_leaves(example)))
    parts = [session.predict(split.batch(some)[0]) for some in rows.split(chunk)]
    return [torch.cat(output) for output in zip(*parts, strict=True)]
