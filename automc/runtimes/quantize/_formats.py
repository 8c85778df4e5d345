from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

# Without VNNI, x86 sums two products in 16 bits: 2 × 255 × 64 fits, and anything more saturates.
WEIGHT_LEVELS = 64


@dataclass(frozen=True)
class InputGrid:
    """An input of fewer than eight bits."""

    bits: int
    step: float
    zero: int


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """How a layer's weights are stored. Its matrices have a row for each output.

    Each row's own scale is read from the graph, where batch normalisation has been folded into it.
    """

    bits: int
    kept: NDArray[np.bool_] | None
    """False for the zeros of a sparse layer."""
    codes: NDArray[np.uint8] | None = None
    """Indices into `levels`; None for float weights."""
    levels: NDArray[np.int8] | None = None
    bucket_steps: NDArray[np.float32] | None = None
    bucket: int = 0
    """The number of weights that share each of `bucket_steps`."""
    input: InputGrid | None = None
