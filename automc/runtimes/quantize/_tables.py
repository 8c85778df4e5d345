"""Embedding tables in eight bits or four. Four are unpacked at load, so a look-up takes the same time either way."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto

from automc.runtimes._onnx_graph import Builder
from automc.runtimes.quantize._formats import FULL_RANGE, Floats
from automc.runtimes.quantize._weights import row_codes, row_scales

# Such as that of positions. It becomes floats at load, which saves three operators on each run.
_LARGEST_TO_RESTORE = 2**19
# The Lloyd-Max levels for a normal distribution, whose standard deviation is then `_DEVIATION`.
_LEVELS = np.array([-127, -96, -75, -58, -44, -31, -18, -6, 6, 18, 31, 44, 58, 75, 96, 127], np.int8)
_DEVIATION = 46.5
_NEAREST = np.abs(np.arange(-FULL_RANGE, FULL_RANGE + 1)[:, None] - _LEVELS).argmin(1).astype(np.uint8)
_LLOYD_STEPS, _VALUES_AT_ONCE = 2, 2**17
_SHARE_OF_OUTLIERS = 0.01


@dataclass(frozen=True)
class FourBitTable:
    """A table's rows as 16 levels times a scale. Those that this suits worst, as special tokens' do, take 255."""

    codes: NDArray[np.uint8]
    """Indices of levels."""
    scales: Floats
    outliers: NDArray[np.intp]
    outlier_levels: NDArray[np.int8]

    @classmethod
    def of(cls, table: Floats) -> "FourBitTable":
        parts = np.array_split(table, min(-(-table.size // _VALUES_AT_ONCE), len(table)))
        codes, scales, errors = map(np.concatenate, zip(*map(_fitted, parts), strict=True))
        outliers = np.sort(np.argsort(-errors, kind="stable")[: int(_SHARE_OF_OUTLIERS * len(table))])
        scales[outliers] = row_scales(table[outliers], FULL_RANGE)
        return cls(codes, scales, outliers, row_codes(table[outliers], scales[outliers]))

    def floats(self) -> Floats:
        levels = _LEVELS[self.codes]
        levels[self.outliers] = self.outlier_levels
        return levels * self.scales[:, None]

    def write(self, builder: Builder) -> str:
        """Adds the nodes that unpack it, and returns the name of its int8 levels."""
        rows, columns = self.codes.shape
        codes = np.pad(self.codes, [(0, 0), (0, columns % 2)])
        packed = builder.add("Cast", codes[:, ::2] << 4 | codes[:, 1::2], to=TensorProto.INT32)
        pairs = np.stack([_LEVELS.repeat(len(_LEVELS)), np.tile(_LEVELS, len(_LEVELS))], 1)
        levels = builder.add("Reshape", builder.add("Gather", pairs, packed), np.array([rows, -1]))
        if columns % 2:
            levels = builder.add("Slice", levels, np.array([0]), np.array([columns]), np.array([1]))
        if len(self.outliers):
            levels = builder.add("ScatterND", levels, self.outliers[:, None].astype(np.int64), self.outlier_levels)
        return levels


def _fitted(rows: Floats) -> tuple[NDArray[np.uint8], Floats, Floats]:
    """Each row's codes and scale, by Lloyd's algorithm, and its squared error as a share of its own square."""
    energies = np.einsum("ij,ij->i", rows, rows)
    scales = np.sqrt(energies / rows.shape[1]) / np.float32(_DEVIATION)
    for _ in range(_LLOYD_STEPS):
        steps = np.rint(rows / np.maximum(scales, np.float32(1e-12))[:, None]).clip(-FULL_RANGE, FULL_RANGE)
        codes = _NEAREST.take((steps + FULL_RANGE).astype(np.uint8))
        levels = _LEVELS.astype(np.float32).take(codes)
        products = np.einsum("ij,ij->i", rows, levels)
        scales = products / np.einsum("ij,ij->i", levels, levels)
    return codes, scales, (energies - scales * products) / np.maximum(energies, np.float32(1e-30))


def store_table(builder: Builder, node: NodeProto, levels: int, in_four_bits: bool, gathers_int8: bool) -> None:
    """Rewrites a Gather. Each row has a scale, and of a large table only the rows that are asked for become floats."""
    table, indices = builder.graph.constants[node.input[0]], node.input[1]
    codes: Any
    if in_four_bits:
        packed = FourBitTable.of(table)
        codes, scales = packed.write(builder), packed.scales
    else:
        scales = row_scales(table, levels)
        codes = row_codes(table, scales)
    if table.size <= _LARGEST_TO_RESTORE or not gathers_int8:
        node.input[0] = builder.add("Mul", builder.add("Cast", codes, to=TensorProto.FLOAT), scales[:, None])
        return
    rows = builder.add("Cast", builder.add("Gather", codes, indices), to=TensorProto.FLOAT)
    node.op_type = "Mul"
    node.input[:] = [rows, builder.add("Gather", scales[:, None], indices)]
    del node.attribute[:]
