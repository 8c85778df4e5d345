"""How a model was rewritten on loading, as plain values that a manifest can store."""

from dataclasses import dataclass, field
from typing import Literal

NormalisationStep = Literal["float32", "wrappers", "peft", "parametrizations", "attention"]


@dataclass(frozen=True)
class PlainLayer:
    """An `nn.Linear`, or with a longer `weight_shape` an `nn.ConvNd`, that replaced a module."""

    weight_shape: tuple[int, ...]
    bias: bool
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1


@dataclass(frozen=True)
class Normalisation:
    """The rewrites that made a model plain. Replayed on the user's own class, they give the same architecture."""

    steps: tuple[NormalisationStep, ...] = ()
    """Those that apply throughout the model, in order."""
    layers: dict[str, PlainLayer] = field(default_factory=dict)
    """The modules that were then replaced, by name."""
