"""An entry of the latency table: one layer's shape, and its time."""

from dataclasses import dataclass

from automc.core._structure import Layer


@dataclass(frozen=True)
class Kernel:
    """What decides a layer's time. Equal kernels are timed once."""

    inputs: int
    outputs: int
    groups: int
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    positions: tuple[int, ...]
    int8: bool

    @classmethod
    def of(cls, layer: Layer, inputs: int, outputs: int, int8: bool) -> "Kernel":
        groups = inputs if layer.depthwise else layer.groups
        return cls(inputs, outputs, groups, layer.kernel, layer.stride, layer.positions, int8)


@dataclass(frozen=True)
class KernelTime:
    """The milliseconds of one kernel, and of the conversions into and out of it."""

    work: float
    entering: float
    """Bringing a plain float tensor into the kernel's number format and layout."""
    leaving: float
