"""A decoder-only language model's sizes and tensor names, as plain values."""

from dataclasses import dataclass
from functools import cached_property
from math import prod

TABLE, HEAD, FINAL_NORM = "model.embed_tokens", "lm_head", "model.norm"
_BLOCKS = "model.layers"


def block_name(index: int) -> str:
    return f"{_BLOCKS}.{index}"


def block_of(name: str) -> int | None:
    """The index of the block that a module or a tensor lies in."""
    return int(name.split(".")[2]) if name.startswith(f"{_BLOCKS}.") else None


def renumbered(name: str, kept: list[int]) -> str:
    """A tensor's name in the model that has only these blocks."""
    block = block_of(name)
    return name if block is None else name.replace(block_name(block), block_name(kept.index(block)))


@dataclass(frozen=True)
class DecoderLayout:
    """A model of the Llama family: rotary attention and a gated feed-forward layer, each after an RMS norm."""

    blocks: int
    heads: int
    key_heads: int
    head_size: int
    norm_epsilon: float
    frequencies: tuple[float, ...]
    """Of the rotary embedding."""
    rotary_gain: float
    shapes: dict[str, tuple[int, ...]]
    """Of every tensor, by its name in the checkpoint. A tied head is not among them."""

    @cached_property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """The rows and columns of each linear layer and of the embedding table, by the module's name."""
        return {
            name.removesuffix(".weight"): (shape[0], shape[1]) for name, shape in self.shapes.items() if len(shape) == 2
        }

    @property
    def head(self) -> str:
        """The module whose weight gives the logits."""
        return HEAD if HEAD in self.matrices else TABLE

    @property
    def vocabulary(self) -> int:
        return self.matrices[TABLE][0]

    @property
    def width(self) -> int:
        return self.matrices[TABLE][1]

    def params(self, removed: frozenset[int] = frozenset()) -> int:
        return sum(prod(shape) for name, shape in self.shapes.items() if block_of(name) not in removed)

    def macs(self, removed: frozenset[int] = frozenset()) -> int:
        """The MACs for one token, without attention's own products, which grow with the context."""
        return sum(self.macs_of(name) for name in self.matrices if block_of(name) not in removed)

    def macs_of(self, name: str) -> int:
        is_lookup = name == TABLE and self.head != TABLE
        return 0 if is_lookup else prod(self.matrices[name])

    def tensors_in(self, block: int | None) -> list[str]:
        """The names of a block's tensors, or with None of those outside the blocks."""
        return [name for name in self.shapes if block_of(name) == block]
