"""A LiteRT graph being written. A tensor changes its layout or its number format only when a reader needs that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from automc.runtimes.backends._tflite._flatbuffer import Flatbuffer

Shape = tuple[int, ...]

NHWC = (0, 2, 3, 1)
_NCHW = (0, 3, 1, 2)


class Grid(NamedTuple):
    """The scale and the zero point of an int8 tensor."""

    scale: float
    zero_point: int


def as_int8(level: NDArray[Any]) -> int:
    """A quantized value as int8. ONNX Runtime is fastest with uint8 activations, and LiteRT with int8."""
    return int(level.item()) - (128 if level.dtype == np.uint8 else 0)


@dataclass(frozen=True)
class Value:
    """A tensor of the LiteRT graph."""

    index: int
    shape: Shape
    """As ONNX sees it, whatever the layout."""
    channels_last: bool = False
    grid: Grid | None = None
    rectified: bool = False
    """Known to hold nothing below zero."""

    def stored(self, by_axis: Sequence[Any]) -> list[Any]:
        """Something for each of ONNX's axes, in this tensor's order."""
        return [by_axis[axis] for axis in NHWC] if self.channels_last else list(by_axis)

    def axis(self, axis: int) -> int:
        return self.stored(range(len(self.shape))).index(axis % len(self.shape))


class Graph:
    """Adds operators to a file, and converts their operands as they need."""

    def __init__(self) -> None:
        self.file = Flatbuffer()
        self._written: dict[tuple[object, ...], int] = {}
        self._integers: dict[tuple[object, ...], int] = {}

    def add(self, operator: str, inputs: Sequence[Value | int], like: Value, options: Any = None, **new: Any) -> Value:
        """The result is as `like` is, but for the fields in `new`. The same step is never written twice."""
        result = replace(replace(like, rectified=False), **new)
        indices = [each.index if isinstance(each, Value) else each for each in inputs]
        key = operator, *indices, replace(result, index=0), repr(options and vars(options))
        if key not in self._written:
            dtype = np.int8 if result.grid else np.float32
            self._written[key] = self.file.tensor(result.stored(result.shape), dtype, *result.grid or ())
            self.file.operator(operator, indices, self._written[key], options)
        return replace(result, index=self._written[key])

    def integers(self, values: Any) -> int:
        """An operator's setting."""
        array = np.asarray(values, np.int32)
        key = array.shape, array.tobytes()
        if key not in self._integers:
            self._integers[key] = self.file.constant(array)
        return self._integers[key]

    def floats(self, value: Value) -> Value:
        return self.add("DEQUANTIZE", [value], value, grid=None, rectified=value.rectified) if value.grid else value

    def on_grid(self, value: Value, grid: Grid | None) -> Value:
        if grid is None:
            return self.floats(value)
        if value.grid != grid:
            value = self.add("QUANTIZE", [value], value, grid=grid)
        return replace(value, rectified=grid.zero_point == np.iinfo(np.int8).min)

    def laid_out(self, value: Value, channels_last: bool) -> Value:
        if value.channels_last == channels_last:
            return value
        wanted = replace(value, channels_last=channels_last)
        if value.shape[1] == 1 or value.shape[2:] == (1, 1):
            operator, setting = "RESHAPE", wanted.stored(value.shape)
        else:
            operator, setting = "TRANSPOSE", list(NHWC if channels_last else _NCHW)
        return self.add(operator, [value, self.integers(setting)], wanted, rectified=value.rectified)

    def reshaped(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        # A single pixel's channels lie alike in both layouts.
        source = value if value.shape[2:] == (1, 1) else self.laid_out(value, False)
        return self.add("RESHAPE", [source, self.integers(shape)], source, shape=shape, channels_last=False)

    def operand(self, given: Value | NDArray[Any], channels_last: bool) -> Value:
        """A tensor or a constant, in a layout. With channels last, it gains axes as in broadcasting."""
        shape = given.shape
        if channels_last:
            shape = (1,) * (4 - len(shape)) + shape
        if isinstance(given, Value):
            return self.laid_out(self.reshaped(given, shape), channels_last)
        array = given.astype(np.float32).reshape(shape)
        return Value(self.file.constant(array.transpose(NHWC) if channels_last else array), shape, channels_last)
