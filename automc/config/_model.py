from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from automc.config._fields import ModelSource, Positive, Reference, Section


class ModelConfig(Section):
    """The model to compress: `source(**args)`, with `weights` loaded."""

    source: ModelSource | None = None
    """Code for an `nn.Module`; `timm:`, `torchvision:`, `hf:` or `ultralytics:` and a name; or an `.onnx` file."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Its keyword arguments, any of which can be searched."""
    weights: Path | None = None
    """A state dict, bare or inside a checkpoint, or safetensors."""
    decode: Reference | None = None
    """For a detector of your own: code that turns its outputs into boxes, scores and labels."""
    nms_iou: Annotated[Positive, Field(le=1)] = 0.45
    """The overlap beyond which a box of `decode`'s suppresses a weaker one of its class. 0.7 for a YOLO."""
