"""What an int8 file is written from, beyond its float graph: the target's format, and the calibration."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field


@dataclass(frozen=True)
class Int8Format:
    """The form of int8 that a runtime runs rightly and fastest. ONNX Runtime on x86 runs the defaults."""

    weight_levels: int = 64
    """The largest weight code. Without VNNI, x86 sums two products in 16 bits, where 2 × 255 × 64 just fits."""
    dynamic: bool = True
    """Whether the input of a linear layer over a sequence is scaled anew on each run, or has a calibrated range."""
    channel_alignment: int = 4
    """An image gets idle channels up to a multiple of this, which the first convolution reads faster."""
    lstm_kernel: bool = True
    """Whether an LSTM may use ONNX Runtime's own int8 operator. Otherwise only its weights are stored in int8."""
    weight_zero_points: bool = True
    """Whether weights state their zero points, which are all 0, as ONNX Runtime's int8 kernels want."""
    tuned: bool = False
    """Whether files, float ones too, take the forms that only ONNX Runtime's CPU provider gains from."""
    activations: Annotated[Literal["uint8", "int8", "symmetric"], Field(exclude_if=lambda kind: kind == "uint8")] = (
        "uint8"
    )
    """`symmetric` is TensorRT's form: int8 whose zero point is 0, only at the layers' inputs, with float biases."""
    width_folding: Annotated[bool, Field(exclude_if=lambda folds: not folds)] = False
    """Whether narrow convolutions take neighbouring pixels as channels, which suits ONNX Runtime under AVX-512."""

    @property
    def is_symmetric(self) -> bool:
        return self.activations == "symmetric"


@dataclass(frozen=True)
class Calibration:
    """Statistics of a graph's tensors, by their names in the float export. A vector is float32, in base64."""

    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The lowest and highest value that each int8 tensor holds, after equalisation."""
    channel_scales: dict[str, str] = field(default_factory=dict)
    """For each equalised tensor, what its channels are divided by."""
    channel_means: dict[str, str] = field(default_factory=dict)
    """For each layer's input, the mean of each channel, from which biases are corrected."""
    channel_drifts: dict[str, str] = field(default_factory=dict)
    """For each layer's input, the mean error that rounding gives each channel, which biases make up for too."""
