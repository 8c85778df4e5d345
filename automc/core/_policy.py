"""A compression policy: what each layer keeps, and in which number format."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import not_
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, with_config

INT8, FLOAT16, FLOAT_BITS = 8, 16, 32

# Users edit policies, and a misspelt key must not pass for a default.
_WRITTEN_BY_HAND = with_config(ConfigDict(extra="forbid"))


@_WRITTEN_BY_HAND
@dataclass(frozen=True)
class LayerPolicy:
    """The width and the number format of one layer."""

    channels: int
    """The number of output channels that stay."""
    bits: int = FLOAT_BITS
    activation_bits: int = FLOAT_BITS
    """32 is a float input, which a layer of 16 bits takes as float16."""
    sparsity: float = 0.0
    type: Annotated[str | None, Field(exclude_if=not_)] = None
    """In a language model, ggml's name for it, such as `Q4_K`. It then counts in place of the bits."""
    rank: Annotated[int | None, Field(exclude_if=not_)] = None
    """The channels between a convolution's two factors. Without it, the convolution stays one."""


@_WRITTEN_BY_HAND
@dataclass(frozen=True)
class Policy:
    """A request for compression, by PyTorch's layer names. A layer that is not named stays as it was."""

    format: Literal[1] = 1
    layers: dict[str, LayerPolicy] = field(default_factory=dict)
    removed_blocks: tuple[str, ...] = ()
    overrides: dict[str, Any] = field(default_factory=dict)
    """The values of searched hyperparameters, by dotted config key."""
    settings: Annotated[dict[str, int], Field(exclude_if=not_)] = field(default_factory=dict)
    """Choices that concern the whole model, such as `resolution`. Where there are none, the key is not written."""
    other_int8: Annotated[tuple[str, ...], Field(exclude_if=not_)] = ()
    """The modules outside `layers` that are int8, such as embedding tables and recurrent layers. Likewise."""

    @property
    def int8(self) -> set[str]:
        """The layers that run in int8 kernels, however few bits their weights are stored in."""
        layers = {name for name, layer in self.layers.items() if layer.activation_bits != FLOAT_BITS}
        return layers | (set(self.other_int8) - self.layers.keys())

    @property
    def ranks(self) -> dict[str, int]:
        return {name: layer.rank for name, layer in self.layers.items() if layer.rank}

    @property
    def float16(self) -> set[str]:
        return {name for name, layer in self.layers.items() if layer.bits == FLOAT16}


def has_model_args(keys: Iterable[str]) -> bool:
    """Whether any of these dotted config keys is an argument of the model, which may change its architecture."""
    return any(key.startswith("model.args.") for key in keys)


@dataclass(frozen=True)
class Scheme:
    """The `methods` that decide what a policy's bits and sparsities mean."""

    quantize: Literal["uniform", "codebook"] = "uniform"
    granularity: Literal["channel", "tensor"] | int = "channel"
    sparsity: Literal["unstructured", "2:4"] = "unstructured"

    def is_plain(self, bits: int, activation_bits: int, sparsity: float) -> bool:
        """Whether such a layer is ordinary float or int8, which needs no simulating and no unpacking."""
        is_int8 = bits == activation_bits == INT8 and self.granularity == "channel"
        return not sparsity and (is_int8 or (bits > INT8 and activation_bits == FLOAT_BITS))

    def coded(self, policy: Policy) -> dict[str, LayerPolicy]:
        """The layers that are not plain."""
        return {
            name: layer
            for name, layer in policy.layers.items()
            if not self.is_plain(layer.bits, layer.activation_bits, layer.sparsity)
        }
