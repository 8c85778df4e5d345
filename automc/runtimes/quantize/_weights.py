"""Writes a layer's weights and bias: as plain int8, or from the codes of a low-bit or sparse layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from automc.core import INT8, AutomcError, Int8Format
from automc.runtimes._onnx_graph import Builder
from automc.runtimes.quantize._formats import WEIGHT_LEVELS, Floats, QuantizedWeight
from automc.runtimes.quantize._packing import Packer

_BIAS_LEVELS = 2**30
# A dead channel gets a scale this far below the largest: as good as nothing, yet one that its bias can be counted in.
_FINEST_SCALE = 1e-4
# Weights of so few bits err ten times as much as a scale of one byte does.
_MOST_BITS_FOR_A_COARSE_SCALE = 4


def row_scales(rows: Floats, levels: int, finest: Any = 0) -> Floats:
    """Each row's scale, for symmetric quantization along the last axis."""
    peaks = np.maximum(rows.max(-1), -rows.min(-1))
    return np.maximum(peaks / np.float32(levels), np.maximum(finest, 1e-12)).astype(np.float32)


def row_codes(rows: Floats, scales: Floats) -> NDArray[np.int8]:
    ratios = rows / scales[..., None]
    return np.rint(ratios, out=ratios).astype(np.int8)


class WeightWriter:
    """Writes weights that come with their outputs first. `axis` is where the node wants the outputs."""

    def __init__(self, builder: Builder, packer: Packer | None, int8: Int8Format) -> None:
        """With a `packer`, scales and biases are stored in 16 bits or fewer."""
        self._builder, self._add, self._packer, self._int8 = builder, builder.add, packer, int8

    def floats(self, weight: Floats, axis: int, quantized: QuantizedWeight) -> str:
        """The dequantized weight of a layer that computes in float."""
        rows = weight.reshape(len(weight), -1)
        if quantized.codes is None:
            assert quantized.mask is not None
            flat = self._scattered(self._builder.constant(rows[quantized.mask]), quantized.mask)
            return self._shaped(flat, weight.shape, axis)
        flat, scales = self._decoded(rows, quantized)
        levels = self._add("Cast", self._shaped(flat, rows.shape, 0), to=TensorProto.FLOAT)
        column = self._shaped(self._stored(scales)[0], (-1, 1), 0)
        return self._shaped(self._add("Mul", levels, column), weight.shape, axis)

    def integers(
        self,
        weight: Floats,
        axis: int,
        quantized: QuantizedWeight | None,
        bias: Floats | None,
        input_scale: float,
        input_means: Floats | None,
        idle_channels: int,
    ) -> list[str]:
        """The dequantized weight, and the bias if there is one, for a layer that computes in int8."""
        # In steps as fine as a dead channel's weights, its bias would overflow.
        finest = 0 if bias is None else np.abs(bias) / input_scale / _BIAS_LEVELS
        name, stored_scales, scales, codes = self.codes(weight, axis, quantized, finest, idle_channels)
        zero_points: list[Any] = []
        if self._int8.weight_zero_points:
            zero_points = [self._packer.zeros(len(scales)) if self._packer else np.zeros(len(scales), np.int8)]
        names = [self._add("DequantizeLinear", name, stored_scales, *zero_points, axis=axis)]
        if bias is None:
            return names
        if codes is not None and input_means is not None:
            # Bias correction (Nagel et al., 2019): rounding the weights shifts the mean of each output.
            bias = bias + mean_outputs(weight, input_means) - scales * mean_outputs(codes, input_means)
        if self._int8.is_symmetric:
            # Neither TensorRT nor CUDA dequantizes int32.
            return [*names, self._builder.constant(bias.astype(np.float32))]
        scales = scales * np.float32(input_scale)
        counts = np.clip(np.round(bias / scales), -_BIAS_LEVELS, _BIAS_LEVELS).astype(np.int32)
        operands: list[Any] = [counts, scales]
        if self._packer:
            operands = [self._packer.integers(counts), self._add("Mul", stored_scales, np.float32(input_scale))]
        return [*names, self._add("DequantizeLinear", *operands, axis=0)]

    def codes(
        self, weight: Floats, axis: int, quantized: QuantizedWeight | None, finest: Any = 0, idle_channels: int = 0
    ) -> tuple[str, str, Floats, NDArray[np.int8] | None]:
        """The names of the int8 weight and of its outputs' scales; then those scales, and the codes of plain int8."""
        rows, padding = weight.reshape(len(weight), -1), np.zeros((2, weight.ndim), np.int64)
        padding[1, 1] = idle_channels
        if quantized is None:
            stored_scales, scales = self._stored(row_scales(rows, self._int8.weight_levels, finest))
            codes = row_codes(rows, scales).reshape(weight.shape)
            padded = np.pad(codes, padding.T) if idle_channels else codes
            return self._builder.constant(np.moveaxis(padded, 0, axis)), stored_scales, scales, codes
        flat, scales = self._decoded(rows, quantized)
        assert self._packer
        coarse = self._packer.is_small and quantized.bits <= _MOST_BITS_FOR_A_COARSE_SCALE
        scales = np.maximum(scales, np.maximum(finest, 1e-12)).astype(np.float32)
        stored_scales, scales = self._packer.scales(scales, coarse)
        name = self._shaped(flat, weight.shape, axis)
        return self._add("Pad", name, padding.ravel()) if idle_channels else name, stored_scales, scales, None

    def _stored(self, scales: Floats) -> tuple[str, Floats]:
        """The stored scales' name, and their values as they will be read back."""
        return self._packer.scales(scales) if self._packer else (self._builder.constant(scales), scales)

    def _decoded(self, rows: Floats, quantized: QuantizedWeight) -> tuple[str, Floats]:
        """The name of the int8 levels, in the order of `rows`, and each row's scale."""
        assert quantized.codes is not None and quantized.levels is not None and self._packer
        mask = np.ones(rows.shape, bool) if quantized.mask is None else quantized.mask
        levels = (quantized.levels[quantized.codes] * mask).astype(np.float32)
        if quantized.bits == INT8:
            name = self._builder.constant(quantized.levels[quantized.codes[mask]])
        elif np.ptp(np.diff(quantized.levels.astype(int))):  # A codebook's levels are this layer's alone.
            name = self._add("Gather", quantized.levels, self._packer.codes(quantized.codes[mask], quantized.bits))
        else:
            name = self._packer.levels(quantized.codes[mask], quantized.bits, quantized.levels)
        if quantized.mask is not None:
            name = self._scattered(name, mask)

        factors, size = np.ones((len(rows), 1), np.float32), rows.shape[1]
        if quantized.group_scales is not None:
            factors, size = quantized.group_scales / quantized.group_scales.max(1, keepdims=True), quantized.group_size
            factors = np.maximum(factors * WEIGHT_LEVELS / np.abs(quantized.levels).max(), 1e-3)
        levels *= factors.repeat(size, 1)[:, : rows.shape[1]]
        scales = (rows * levels).sum(1) / np.maximum(np.square(levels).sum(1), 1e-12)
        if np.abs(levels * scales[:, None] - rows).max() > 0.01 * np.abs(rows).max():
            raise AutomcError("The export changed a quantized layer's weights by more than a scale for each output")
        # A normalisation's gain may be negative, but a scale may not.
        finest = _FINEST_SCALE * np.abs(scales).max()
        if quantized.group_scales is not None or (scales < -finest).any():
            name = self._rescaled(name, np.copysign(factors, scales[:, None]), size, rows.shape[1])
        return name, np.maximum(np.abs(scales), finest).astype(np.float32)

    def _rescaled(self, levels: str, factors: Floats, size: int, columns: int) -> str:
        """Multiplies each group of `size` levels by its factor, and rounds them to int8 again."""
        add, shape = self._add, np.array([len(factors), -1])
        each = add("Reshape", self._stored(factors)[0], np.array([*factors.shape, 1]))
        each = add("Reshape", add("Expand", each, np.array([size])), shape)
        if columns % size:
            each = add("Slice", each, np.array([0]), np.array([columns]), np.array([1]))
        product = add("Mul", add("Cast", add("Reshape", levels, shape), to=TensorProto.FLOAT), each)
        return add("Cast", add("Round", product), to=TensorProto.INT8)

    def _scattered(self, values: str, mask: NDArray[np.bool_]) -> str:
        """A running count of the mask's ones finds each value. The zeros read a zero that is put first."""
        assert self._packer
        add, ones = self._add, self._packer.codes(mask, 1)
        return add("Gather", add("Pad", values, np.array([1, 0])), add("Mul", add("CumSum", ones, np.int32(0)), ones))

    def _shaped(self, flat: str, shape: tuple[int, ...], axis: int) -> str:
        shaped = self._add("Reshape", flat, np.array(shape))
        return self._add("Transpose", shaped, perm=[1, 0, *range(2, len(shape))]) if axis else shaped


def mean_outputs(weight: NDArray[Any], input_means: Floats) -> Floats:
    """A layer's mean outputs without its bias, away from the borders. It may be a grouped convolution."""
    means = input_means.reshape(-1, weight.shape[1])
    grouped = weight.reshape(len(means), -1, weight.shape[1], weight[0, 0].size)
    return np.einsum("goik,gi->go", grouped, means).ravel()
