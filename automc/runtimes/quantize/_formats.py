"""How low-bit and sparse layers are handed to the writer, and how calibrated vectors are stored."""

from base64 import b64decode, b64encode
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from automc.core import Int8Format

Floats = NDArray[np.float32]

ACTIVATION_LEVELS = 255
WEIGHT_LEVELS = Int8Format.weight_levels
"""The largest level of a low-bit or sparse layer, which is the same on every target."""
FULL_RANGE = 127
"""The largest weight code where sums cannot saturate."""
SIGMOID_REACH = 6.25
"""Beyond this, a sigmoid rounds to 0 or 1 in eight bits."""


@dataclass(frozen=True)
class InputGrid:
    """The quantization of an input of fewer than eight bits."""

    bits: int
    scale: float
    zero_point: int


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """How a low-bit or sparse layer's weights are stored. Its matrices have a row for each output.

    Each row's own scale is read from the graph, where batch normalisation has been folded into it.
    """

    bits: int
    mask: NDArray[np.bool_] | None
    """False for the zeros of a sparse layer."""
    codes: NDArray[np.uint8] | None = None
    """Indices into `levels`; None for float weights."""
    levels: NDArray[np.int8] | None = None
    group_scales: Floats | None = None
    group_size: int = 0
    """The number of weights that share each of `group_scales`."""
    input: InputGrid | None = None


def encode_vector(values: NDArray[Any]) -> str:
    return b64encode(values.astype("<f4").tobytes()).decode()


def decode_vector(text: str) -> Floats:
    return np.frombuffer(b64decode(text), "<f4")
