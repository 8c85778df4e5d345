import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from automc.data._spool import chunks_of

_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|index|idx|row|no)|unnamed: 0)|.*[a-z](Id|ID)")
_FEWEST_ROWS = 10


def row_ids(features: Sequence[str], array: Any) -> list[str]:
    """The features that seem to number the rows: distinct whole numbers, which are consecutive or are named so."""
    if not features or len(array) < _FEWEST_ROWS:
        return []
    whole, low, high = np.ones(len(features), bool), np.full(len(features), np.inf), np.full(len(features), -np.inf)
    for chunk in chunks_of(array):
        whole &= (chunk == chunk.round()).all(0)
        low, high = np.minimum(low, chunk.min(0)), np.maximum(high, chunk.max(0))
    return [
        name
        for at, name in enumerate(features)
        if whole[at]
        and (_ID_NAME.fullmatch(name) or high[at] - low[at] == len(array) - 1)
        and len(np.unique(np.concatenate([chunk[:, at].copy() for chunk in chunks_of(array)]))) == len(array)
    ]
