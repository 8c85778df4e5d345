"""The forms in which a packed file stores a vector, each with the standard operators that decode it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from automc.runtimes._onnx_graph import Builder
from automc.runtimes.quantize._formats import Floats

# Scales are small, and float16 is precise only from 6e-5.
_HALF_FACTOR = np.float32(2**10)
# A scale is then off by at most 1.1%. Twice that error showed in a 2-bit ResNet's outputs.
_LOGARITHM_BASE, _LARGEST_BYTE = 2 ** (1 / 32), 255


class Encoding(ABC):
    """One such form. Equal encodings share a pool."""

    @abstractmethod
    def decode(self, encoded: NDArray[Any]) -> NDArray[Any]:
        """What the operators compute."""

    @abstractmethod
    def write(self, builder: Builder, encoded: NDArray[Any]) -> str:
        """Adds the constant and the operators, and returns the decoded vector's name."""

    @abstractmethod
    def bytes_for(self, count: int) -> float:
        """About what so many values take in the file, with the operators and the Split after them."""

    def padding(self, count: int) -> int:
        """The number of values that must follow so many."""
        return 0


@dataclass(frozen=True)
class Codes(Encoding):
    """Codes of so many bits. They become the int8 `levels` that they stand for, or without those int32."""

    bits: int
    levels: tuple[int, ...] = ()

    def decode(self, encoded: NDArray[Any]) -> NDArray[Any]:
        return np.array(self.levels, np.int8)[encoded] if self.levels else encoded.astype(np.int32)

    def write(self, builder: Builder, encoded: NDArray[Any]) -> str:
        add = builder.add
        digits = np.unpackbits(encoded[:, None], axis=1, count=self.bits, bitorder="little")
        packed = np.packbits(digits, bitorder="little")[:, None]
        # Not BitShift, whose result OpenVINO rounds to the nearest.
        masked = add("BitwiseAnd", packed, 2 ** np.arange(8, dtype=np.uint8))
        rows = add("Reshape", add("Cast", masked, to=TensorProto.BOOL), np.array([-1, self.bits]))
        sums = add("MatMul", add("Cast", rows, to=TensorProto.FLOAT), 2 ** np.arange(self.bits, dtype=np.float32))
        codes = add("Cast", sums, to=TensorProto.INT32)
        return add("Gather", np.array(self.levels, np.int8), codes) if self.levels else codes

    def bytes_for(self, count: int) -> float:
        return count * self.bits / 8 + len(self.levels) + 260

    def padding(self, count: int) -> int:
        return -count % 8


@dataclass(frozen=True)
class Zeros(Encoding):
    """int8 zeros, as the weights' zero points are."""

    def decode(self, encoded: NDArray[Any]) -> NDArray[Any]:
        return encoded

    def write(self, builder: Builder, encoded: NDArray[Any]) -> str:
        return builder.add("Expand", np.int8(0), np.array(encoded.shape))

    def bytes_for(self, count: int) -> float:
        return 75


@dataclass(frozen=True)
class Shorts(Encoding):
    """int32 values that fit in int16."""

    def decode(self, encoded: NDArray[Any]) -> NDArray[Any]:
        return encoded.astype(np.int32)

    def write(self, builder: Builder, encoded: NDArray[Any]) -> str:
        return builder.add("Cast", encoded, to=TensorProto.INT32)

    def bytes_for(self, count: int) -> float:
        return 2 * count + 65


@dataclass(frozen=True)
class Halves(Encoding):
    """Scales in float16."""

    error = 2e-3
    """The relative error of a scale that is within its range."""

    def encode(self, scales: Floats) -> NDArray[Any]:
        return np.clip(scales * _HALF_FACTOR, -6e4, 6e4).astype(np.float16)

    def decode(self, encoded: NDArray[Any]) -> Floats:
        return encoded.astype(np.float32) / _HALF_FACTOR

    def write(self, builder: Builder, encoded: NDArray[Any]) -> str:
        return builder.add("Div", builder.add("Cast", encoded, to=TensorProto.FLOAT), _HALF_FACTOR)

    def bytes_for(self, count: int) -> float:
        return 2 * count + 95


@dataclass(frozen=True)
class Logarithms(Encoding):
    """Positive scales in a byte each, which spans eight octaves up from the `least`."""

    least: float
    error = 0.011
    """The relative error of a scale that is within its range."""

    @classmethod
    def around(cls, scales: Floats) -> "Logarithms":
        middle = np.sqrt(float(scales.min()) * float(scales.max()))
        return cls(float(np.float32(middle / _LOGARITHM_BASE ** (_LARGEST_BYTE / 2))))

    def encode(self, scales: Floats) -> NDArray[Any]:
        return np.emath.logn(_LOGARITHM_BASE, scales / self.least).round().clip(0, _LARGEST_BYTE).astype(np.uint8)

    def decode(self, encoded: NDArray[Any]) -> Floats:
        return np.float32(_LOGARITHM_BASE) ** encoded.astype(np.float32) * np.float32(self.least)

    def write(self, builder: Builder, encoded: NDArray[Any]) -> str:
        powers = builder.add("Pow", np.float32(_LOGARITHM_BASE), builder.add("Cast", encoded, to=TensorProto.FLOAT))
        return builder.add("Mul", powers, np.float32(self.least))

    def bytes_for(self, count: int) -> float:
        return count + 125
