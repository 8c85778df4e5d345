"""One ONNX node, as the function that translates it sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from automc.core import InputError
from automc.runtimes.backends._tflite._graph import Graph, Grid, Shape, Value


@dataclass(frozen=True)
class Levels:
    """A layer's int8 weight."""

    values: NDArray[np.int8]
    scales: NDArray[np.float32]
    """One, or one for each place along `axis`."""
    axis: int


@dataclass(frozen=True)
class Step:
    """A node, with its operands resolved."""

    operator: str
    operands: list[Any]
    """Each is a Value, a constant array, or None if it was left out."""
    settings: dict[str, Any]
    shapes: list[Shape]
    """Those of the results."""
    grid: Grid | None
    """What the result is rounded to at once, if anything."""
    levels: Levels | None
    """The second operand as it is stored, if that is in int8."""

    @property
    def source(self) -> Value:
        if not isinstance(self.operands[0], Value):
            raise unsupported(self.operator, "of a constant")
        return self.operands[0]

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def int8_grid(self) -> Grid | None:
        """The result's, if the step lies between int8 tensors."""
        return self.grid if all(each.grid for each in self.operands if isinstance(each, Value)) else None

    def constant(self, at: int, attribute: str = "", default: Any = None) -> Any:
        """An operand, or the attribute that stood for it in older opsets."""
        operand = self.operands[at] if at < len(self.operands) else None
        if isinstance(operand, Value):
            raise unsupported(self.operator, f"whose operand {at + 1} is computed")
        return self.settings.get(attribute, default) if operand is None else operand


Translate = Callable[[Graph, Step], Value | list[Value]]


def unsupported(operator: str, kind: str = "") -> InputError:
    return InputError(f"The model cannot be written for litert: automc does not translate {operator} {kind}".strip())
