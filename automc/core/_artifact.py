"""What a trial produces: a model's files, its manifest and its checkpoint."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Final, Literal

from pydantic import Field

from automc.core._model_file import ModelFile
from automc.core._normalisation import Normalisation
from automc.core._policy import Policy, Scheme
from automc.core._quantization import Calibration, Int8Format
from automc.core._trial import Trial

ONNX: Final = "model.onnx"
GGUF: Final = "model.gguf"
OPSET = 18
SLICE_END = 2**31 - 1
"""An ONNX Slice that ends here, or later, runs to the end of its axis."""


@dataclass(frozen=True)
class PruningPlan:
    """What was physically done to a model. Replayed on the original architecture, it gives the compressed one."""

    kept: dict[str, dict[int, tuple[int, ...]]] = field(default_factory=dict)
    """For each narrowed parameter or buffer, and each of its narrowed axes, the original indices that stay."""
    skipped: dict[str, Literal["input", "zero", "input, None", "zero, None"]] = field(default_factory=dict)
    """The modules of removed blocks, each with what it now returns: its input or zeros, alone or first of a pair."""
    counts: dict[str, int] = field(default_factory=dict)
    """The new values of modules' attributes that state a size, such as `attention.num_heads`."""

    def then(self, later: "PruningPlan") -> "PruningPlan":
        """The plan that applies this one, and then `later` to its result."""
        kept = {name: dict(axes) for name, axes in self.kept.items()}
        for name, axes in later.kept.items():
            for axis, indices in axes.items():
                before = kept.setdefault(name, {}).get(axis)
                kept[name][axis] = tuple(before[index] for index in indices) if before else indices
        return PruningPlan(kept, self.skipped | later.skipped, self.counts | later.counts)


@dataclass(frozen=True)
class ExportSpec:
    """How a model is exported, beyond its example's shapes."""

    free_batch: bool = True
    free_axes: tuple[tuple[int, int], ...] = ()
    """Other axes of any length: each is an input's place among the tensors, and its axis."""
    opset: int = OPSET
    dynamo: bool = False
    """Whether the model needs PyTorch's newer exporter."""
    output_names: tuple[str, ...] = ()
    """The task's names for the first outputs, in place of the model's."""
    int8: Int8Format = field(default_factory=Int8Format)


@dataclass(frozen=True)
class Manifest:
    """`manifest.json`: all that is needed to rebuild a compressed model and to feed it."""

    format: Literal[1] = 1
    source: str | None = None
    """The model's `model.source`; None for a model that was passed from Python."""
    args: dict[str, Any] = field(default_factory=dict)
    surgery: PruningPlan = field(default_factory=PruningPlan)
    scheme: Scheme = field(default_factory=Scheme)
    inputs: Any = None
    """The batch that was exported, nested as the model takes it, with text such as `float32[1, 3]` for each tensor."""
    free_batch: bool = True
    activation_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The calibrated range of each int8 tensor, by its name in the float export."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    classes: tuple[int | str, ...] = ()
    free_axes: tuple[tuple[int, int], ...] = ()
    opset: int = OPSET
    normalisation: Normalisation = field(default_factory=Normalisation)
    """How the model was rewritten on loading, before anything above was done to it."""
    dynamo: bool = False
    output_names: tuple[str, ...] = ()
    int8: Int8Format = field(default_factory=Int8Format)
    channel_scales: dict[str, str] = field(default_factory=dict)
    channel_means: dict[str, str] = field(default_factory=dict)
    channel_drifts: dict[str, str] = field(default_factory=dict)
    file: Annotated[Literal["model.onnx", "model.gguf"], Field(exclude_if=lambda name: name == ONNX)] = ONNX
    """Of a GGUF file, only the source and the arguments are stated here: it describes itself."""

    @property
    def calibration(self) -> Calibration:
        return Calibration(self.activation_ranges, self.channel_scales, self.channel_means, self.channel_drifts)

    def calibrated(self, calibration: Calibration) -> "Manifest":
        return replace(
            self,
            activation_ranges=calibration.ranges,
            channel_scales=calibration.channel_scales,
            channel_means=calibration.channel_means,
            channel_drifts=calibration.channel_drifts,
        )

    @property
    def spec(self) -> ExportSpec:
        return ExportSpec(self.free_batch, self.free_axes, self.opset, self.dynamo, self.output_names, self.int8)


@dataclass(frozen=True)
class Artifact:
    """One model's folder, as a value that can travel between nodes."""

    file: ModelFile
    """ONNX, or a language model's GGUF."""
    weights: ModelFile
    """Those that training goes on from: safetensors, or that same GGUF file."""
    policy: Policy
    manifest: Manifest
    extras: dict[str, ModelFile] = field(default_factory=dict)
    """Other files, by name: a tokenizer, or the model in its runtime's own format."""


@dataclass(frozen=True)
class Checkpoint:
    """A long fine-tune, part of the way through."""

    trial: Trial
    manifest: Manifest
    weights: bytes
    progress: float
    """Through its learning-rate schedule, from 0 to 1."""
    seconds_left: float
