from dataclasses import dataclass, field
from typing import Any, Literal

FLOAT_BITS = 32


@dataclass(frozen=True)
class LayerPolicy:
    channels: int
    """The number of output channels that stay."""
    bits: int = FLOAT_BITS
    activation_bits: int = FLOAT_BITS
    sparsity: float = 0.0


@dataclass(frozen=True)
class Policy:
    """A request for compression, by PyTorch's layer names. A layer that is not named stays as it was."""

    format: Literal[1] = 1
    layers: dict[str, LayerPolicy] = field(default_factory=dict)
    removed_blocks: tuple[str, ...] = ()
    overrides: dict[str, Any] = field(default_factory=dict)
    """The values of searched hyperparameters, by dotted config key."""
