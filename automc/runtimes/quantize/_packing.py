"""Stores arrays in few bytes, with the standard operators that restore them. A runtime folds those at load.

Arrays of one encoding share one constant and one set of operators, which would otherwise outweigh a small layer.
"""

from collections import defaultdict
from math import ceil, log2
from typing import Any

import numpy as np
from numpy.typing import NDArray

from automc.runtimes._onnx_graph import Builder
from automc.runtimes.quantize._encodings import Codes, Encoding, Halves, Logarithms, Shorts, Zeros
from automc.runtimes.quantize._formats import ACTIVATION_LEVELS, Floats

# Unpacking takes four bytes for every bit, for a moment.
_MOST_IN_A_POOL = 2_000_000
# A constant's name, type and shape, beyond what an output of Split takes.
_HEADER_BYTES = 8
_SHARED_SCALES_IN_AN_OCTAVE, _SHARED_ZERO_POINTS = 4, range(16, ACTIVATION_LEVELS, 16)


class Packer:
    """Pools arrays by encoding. Each method returns the name of a vector, and `finish` writes the nodes for them."""

    def __init__(self, builder: Builder, is_small: bool) -> None:
        self._builder = builder
        self.is_small = is_small
        """Whether scales are so large a part of the file that they are worth rounding coarsely."""
        self._pools: dict[Encoding, dict[str, NDArray[Any]]] = defaultdict(dict)
        self._names: dict[tuple[Encoding, bytes], str] = {}

    def codes(self, array: NDArray[Any], bits: int) -> str:
        """Pools codes of so many bits, which are unpacked as int32."""
        return self._pooled(Codes(bits), array.astype(np.uint8))

    def levels(self, codes: NDArray[Any], bits: int, levels: NDArray[np.int8]) -> str:
        """Pools codes, which are unpacked as their levels. Each set of levels makes a pool."""
        return self._pooled(Codes(bits, tuple(levels.tolist())), codes.astype(np.uint8))

    def zeros(self, count: int) -> str:
        return self._pooled(Zeros(), np.zeros(count, np.int8))

    def integers(self, array: NDArray[np.int32]) -> str:
        fits = np.abs(array).max() <= np.iinfo(np.int16).max
        return self._pooled(Shorts(), array.astype(np.int16)) if fits else self._builder.constant(array.ravel())

    def scales(self, array: Floats, coarse: bool = False) -> tuple[str, Floats]:
        """Pools scales, in a byte each if they may be `coarse`. Also returns the values as they will be read back."""
        encodings: list[Logarithms | Halves] = []
        if coarse:
            encodings, own = [each for each in self._pools if isinstance(each, Logarithms)], Logarithms.around(array)
            # Later layers will share the first such pool, but another must pay for itself.
            if not encodings or own.bytes_for(array.size) < 2 * array.size:
                encodings.append(own)
        encodings.append(Halves())
        for encoding in encodings:
            encoded = encoding.encode(array)
            if np.allclose(restored := encoding.decode(encoded), array, rtol=encoding.error, atol=0):
                return self._pooled(encoding, encoded), restored
        return self._builder.constant(array.ravel()), array

    def finish(self) -> None:
        for encoding, pool in self._pools.items():
            names, size = [], 0
            for at, (name, array) in enumerate(pool.items(), start=1):
                names.append(name)
                size += len(array)
                if size >= _MOST_IN_A_POOL or at == len(pool):
                    self._write(encoding, {name: pool[name] for name in names})
                    names, size = [], 0

    def _pooled(self, encoding: Encoding, array: NDArray[Any]) -> str:
        # A layer that is called twice asks twice.
        name = self._names.setdefault((encoding, array.tobytes()), self._builder.fresh())
        self._pools[encoding][name] = array.ravel()
        return name

    def _write(self, encoding: Encoding, arrays: dict[str, NDArray[Any]]) -> None:
        whole, sizes = np.concatenate(list(arrays.values())), [len(array) for array in arrays.values()]
        plain_bytes = encoding.decode(whole[:1]).itemsize * len(whole) + _HEADER_BYTES * len(arrays)
        if plain_bytes <= encoding.bytes_for(len(whole)):
            self._builder.graph.constants.update({name: encoding.decode(array) for name, array in arrays.items()})
            return
        if spare := encoding.padding(len(whole)):
            sizes.append(spare)
        vector = encoding.write(self._builder, np.pad(whole, (0, spare)))
        self._builder.write("Split", [vector, np.array(sizes)], [*arrays, self._builder.fresh()][: len(sizes)])


def shared_range(low: float, high: float) -> tuple[float, float]:
    """An activation's range, widened so that its scale and zero point are among a few, which a file stores once."""
    if high <= 0:
        return low, high
    zero_point, scale = 0, high / ACTIVATION_LEVELS
    if low < 0:
        scales = {zero: max(-low / zero, high / (ACTIVATION_LEVELS - zero)) for zero in _SHARED_ZERO_POINTS}
        zero_point, scale = min(scales.items(), key=lambda item: item[1])
    scale = 2 ** (ceil(log2(scale) * _SHARED_SCALES_IN_AN_OCTAVE) / _SHARED_SCALES_IN_AN_OCTAVE)
    return -zero_point * scale, (ACTIVATION_LEVELS - zero_point) * scale
