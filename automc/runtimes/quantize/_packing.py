"""Stores arrays in few bytes, with the standard operators that restore them. A runtime folds those at load.

Arrays of one kind share one constant and one set of operators, which would otherwise outweigh a small layer.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from automc.runtimes._onnx_graph import Builder

# Unpacking takes four bytes for every bit, for a moment.
_MOST_IN_A_POOL = 2_000_000
# Scales are small, and float16 is precise only from 6e-5.
_HALF_FACTOR = 2.0**10


class _Codes(NamedTuple):
    """A kind of array: codes of so many bits, and the int8 levels that they stand for, if all have the same."""

    bits: int
    levels: tuple[int, ...] = ()


class Packer:
    """Pools arrays by kind. Each method returns the name of a vector, and `finish` writes the nodes for them."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._pools: dict[_Codes | str, dict[str, NDArray[Any]]] = defaultdict(dict)
        self._names: dict[tuple[_Codes | str, bytes], str] = {}

    def codes(self, array: NDArray[Any], bits: int) -> str:
        """Pools codes of so many bits, which are unpacked as int32."""
        return self._pooled(_Codes(bits), array.astype(np.uint8))

    def levels(self, codes: NDArray[Any], bits: int, levels: NDArray[np.int8]) -> str:
        """Pools codes, which are unpacked as their levels. Each set of levels makes a pool."""
        return self._pooled(_Codes(bits, tuple(levels.tolist())), codes.astype(np.uint8))

    def integers(self, array: NDArray[np.int32]) -> str:
        fits = np.abs(array).max() <= np.iinfo(np.int16).max
        return self._pooled("int16", array.astype(np.int16)) if fits else self._builder.constant(array.ravel())

    def scales(self, array: NDArray[np.float32]) -> tuple[str, NDArray[np.float32]]:
        """Pools scales. Also returns the values as they will be read back."""
        halves = np.clip(array * _HALF_FACTOR, -6e4, 6e4).astype(np.float16)
        restored = halves.astype(np.float32) / np.float32(_HALF_FACTOR)
        if np.allclose(restored, array, rtol=2e-3, atol=0):
            return self._pooled("float16", halves), restored
        return self._builder.constant(array.ravel()), array

    def finish(self) -> None:
        for kind, pool in self._pools.items():
            names, size = [], 0
            for at, (name, array) in enumerate(pool.items(), start=1):
                names.append(name)
                size += len(array)
                if size >= _MOST_IN_A_POOL or at == len(pool):
                    self._write(kind, {name: pool[name] for name in names})
                    names, size = [], 0

    def _pooled(self, kind: _Codes | str, array: NDArray[Any]) -> str:
        # A layer that is called twice asks twice.
        name = self._names.setdefault((kind, array.tobytes()), self._builder.fresh())
        self._pools[kind][name] = array.ravel()
        return name

    def _write(self, kind: _Codes | str, arrays: dict[str, NDArray[Any]]) -> None:
        add, whole = self._builder.add, np.concatenate(list(arrays.values()))
        sizes = [len(array) for array in arrays.values()]
        if kind == "float16":
            vector = add("Div", add("Cast", whole, to=TensorProto.FLOAT), np.float32(_HALF_FACTOR))
        elif isinstance(kind, _Codes):
            spare = -len(whole) % 8
            vector = add("Cast", self._unpacked(np.pad(whole, (0, spare)), kind.bits), to=TensorProto.INT32)
            if kind.levels:
                vector = add("Gather", np.array(kind.levels, np.int8), vector)
            if spare:
                sizes.append(spare)
        else:
            vector = add("Cast", whole, to=TensorProto.INT32)
        outputs = [*arrays, self._builder.fresh()][: len(sizes)]
        self._builder.write("Split", [vector, np.array(sizes)], outputs)

    def _unpacked(self, codes: NDArray[np.uint8], bits: int) -> str:
        add = self._builder.add
        digits = np.unpackbits(codes[:, None], axis=1, count=bits, bitorder="little")
        packed = np.packbits(digits, bitorder="little")[:, None]
        # Not BitShift, whose result OpenVINO rounds to the nearest.
        masked = add("BitwiseAnd", packed, 2 ** np.arange(8, dtype=np.uint8))
        rows = add("Reshape", add("Cast", masked, to=TensorProto.BOOL), np.array([-1, bits]))
        return add("MatMul", add("Cast", rows, to=TensorProto.FLOAT), 2 ** np.arange(bits, dtype=np.float32))
