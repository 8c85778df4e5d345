"""Writes a layer's weights and bias as its Coding says, or as plain int8 where it has none."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from automc.core import INT8, AutomcError
from automc.runtimes._onnx_graph import Builder
from automc.runtimes.quantize._formats import WEIGHT_LEVELS, QuantizedWeight
from automc.runtimes.quantize._packing import Packer

Floats = NDArray[np.float32]

_BIAS_LEVELS = 2**30
# A dead channel gets a scale this far below the largest: as good as nothing, yet one that its bias can be counted in.
_FINEST_SCALE = 1e-4


class WeightWriter:
    """Weights come with their outputs first. `axis` is where the node wants the outputs."""

    def __init__(self, builder: Builder, packer: Packer | None) -> None:
        """With a `packer`, scales and biases are stored in 16 bits."""
        self._builder, self._add, self._packer = builder, builder.add, packer

    def floats(self, weight: Floats, axis: int, coding: QuantizedWeight) -> str:
        """For a layer that computes in float."""
        rows = weight.reshape(len(weight), -1)
        if coding.codes is None:
            assert coding.kept is not None
            flat = self._scattered(self._builder.constant(rows[coding.kept]), coding.kept)
            return self._shaped(flat, weight.shape, axis)
        flat, steps = self._decoded(rows, coding)
        levels = self._add("Cast", self._shaped(flat, rows.shape, 0), to=TensorProto.FLOAT)
        scales = self._shaped(self._scales(steps)[0], (-1, 1), 0)
        return self._shaped(self._add("Mul", levels, scales), weight.shape, axis)

    def integers(
        self,
        weight: Floats,
        axis: int,
        coding: QuantizedWeight | None,
        bias: Floats | None,
        input_step: float,
        padding: NDArray[np.int64] | None,
    ) -> list[str]:
        """The dequantized weight, and the bias if there is one, for a layer that computes in int8."""
        # In steps as fine as a dead channel's weights, its bias would overflow.
        finest = 0 if bias is None else np.abs(bias) / input_step / _BIAS_LEVELS
        levels, scales, steps = self.levels(weight, axis, coding, finest, padding)
        names = [self._add("DequantizeLinear", levels, scales, np.zeros(len(steps), np.int8), axis=axis)]
        if bias is not None:
            steps = steps * np.float32(input_step)
            counts = np.round(bias / steps).astype(np.int32)
            if self._packer:
                operands: list[Any] = [self._packer.integers(counts), self._add("Mul", scales, np.float32(input_step))]
            else:
                operands = [counts, steps]
            names.append(self._add("DequantizeLinear", *operands, axis=0))
        return names

    def levels(
        self,
        weight: Floats,
        axis: int,
        coding: QuantizedWeight | None,
        finest: Any = 0,
        padding: NDArray[np.int64] | None = None,
    ) -> tuple[str, str, Floats]:
        """The names of the int8 weight and of its outputs' scales, and those scales."""
        rows, finest = weight.reshape(len(weight), -1), np.maximum(finest, 1e-12)
        if coding is None:
            scales, steps = self._scales(np.maximum(np.abs(rows).max(1) / WEIGHT_LEVELS, finest).astype(np.float32))
            stored = np.moveaxis(np.round(rows / steps[:, None]).astype(np.int8).reshape(weight.shape), 0, axis)
            return self._builder.constant(stored if padding is None else np.pad(stored, padding.T)), scales, steps
        flat, steps = self._decoded(rows, coding)
        scales, steps = self._scales(np.maximum(steps, finest).astype(np.float32))
        levels = self._shaped(flat, weight.shape, axis)
        return levels if padding is None else self._add("Pad", levels, padding.ravel()), scales, steps

    def _scales(self, steps: Floats) -> tuple[str, Floats]:
        return self._packer.scales(steps) if self._packer else (self._builder.constant(steps), steps)

    def _decoded(self, rows: Floats, coding: QuantizedWeight) -> tuple[str, Floats]:
        """The name of the int8 levels, in the order of `rows`, and each row's scale."""
        assert coding.codes is not None and coding.levels is not None and self._packer
        kept = np.ones(rows.shape, bool) if coding.kept is None else coding.kept
        levels = (coding.levels[coding.codes] * kept).astype(np.float32)
        if coding.bits == INT8:
            name = self._builder.constant(coding.levels[coding.codes[kept]])
        else:
            name = self._add("Gather", coding.levels, self._packer.codes(coding.codes[kept], coding.bits))
        if coding.kept is not None:
            name = self._scattered(name, kept)

        buckets, size = coding.bucket_steps, coding.bucket
        if buckets is None:
            buckets, size = np.ones((len(rows), 1), np.float32), rows.shape[1]
        factors = buckets / buckets.max(1, keepdims=True)
        if coding.bucket_steps is not None:
            factors = np.maximum(factors * WEIGHT_LEVELS / np.abs(coding.levels).max(), 1e-3)
        levels *= factors.repeat(size, 1)[:, : rows.shape[1]]
        steps = (rows * levels).sum(1) / np.maximum(np.square(levels).sum(1), 1e-12)
        if np.abs(levels * steps[:, None] - rows).max() > 0.01 * np.abs(rows).max():
            raise AutomcError("The export changed a quantized layer's weights by more than a scale for each output")
        # A normalisation's gain may be negative, but a scale may not.
        finest = _FINEST_SCALE * np.abs(steps).max()
        if coding.bucket_steps is not None or (steps < -finest).any():
            name = self._rescaled(name, np.copysign(factors, steps[:, None]), size, rows.shape[1])
        return name, np.maximum(np.abs(steps), finest).astype(np.float32)

    def _rescaled(self, levels: str, factors: Floats, size: int, columns: int) -> str:
        """Multiplies each run of `size` levels by its factor, and rounds them to int8 again."""
        add, shape = self._add, np.array([len(factors), -1])
        each = add("Reshape", self._scales(factors)[0], np.array([*factors.shape, 1]))
        each = add("Reshape", add("Expand", each, np.array([size])), shape)
        if columns % size:
            each = add("Slice", each, np.array([0]), np.array([columns]), np.array([1]))
        product = add("Mul", add("Cast", add("Reshape", levels, shape), to=TensorProto.FLOAT), each)
        return add("Cast", add("Round", product), to=TensorProto.INT8)

    def _scattered(self, values: str, kept: NDArray[np.bool_]) -> str:
        """A running count of the mask's ones finds each value. The zeros read a zero that is put first."""
        assert self._packer
        add, mask = self._add, self._packer.codes(kept, 1)
        return add("Gather", add("Pad", values, np.array([1, 0])), add("Mul", add("CumSum", mask, np.int32(0)), mask))

    def _shaped(self, flat: str, shape: tuple[int, ...], axis: int) -> str:
        shaped = self._add("Reshape", flat, np.array(shape))
        return self._add("Transpose", shaped) if axis else shaped
