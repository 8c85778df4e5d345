"""The dimensions of a compression space, and what each option asks of the model."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from automc.core import INT8, Cost, Point, Policy

REMOVED = 0
"""As a width: the block that holds these channels goes altogether."""
DENSE = 100
"""As a density, which is the percentage of weights that are not zeros."""
WHOLE = 100
"""As the percentage of a convolution's MACs that its factors take: it is not factorised."""


@dataclass
class Edits:
    """What a point asks for, as its choices write it down."""

    widths: dict[str, int] = field(default_factory=dict)
    """By group."""
    removed_blocks: list[str] = field(default_factory=list)
    formats: dict[str, dict[str, int]] = field(default_factory=lambda: defaultdict(dict))
    """By layer: its `bits`, `activation_bits` and `density`."""
    factors: dict[str, int] = field(default_factory=dict)
    """By factorised layer: the percentage of its MACs that stays."""
    quantizes_others: bool = False
    """Whether the weights that are in no layer are int8, even if no layer is."""
    table_bits: dict[str, int] = field(default_factory=dict)
    """For the embedding tables that take fewer bits than those."""
    settings: dict[str, int] = field(default_factory=dict)
    """Those of `Policy.settings`."""
    overrides: dict[str, Any] = field(default_factory=dict)
    """By dotted config key."""


@dataclass(frozen=True)
class CompressionChoice:
    """One dimension of the space. This base class is a setting of the whole model, such as its resolution."""

    name: str
    options: tuple[int, ...]
    """From the most compressed to the least."""
    cost_factors: Mapping[Cost, Mapping[int, float]] = field(default_factory=dict, hash=False, kw_only=True)
    """What each option multiplies a cost of the whole model by. Timed trials correct those of latency."""
    reversible: bool = field(default=False, kw_only=True)
    """Whether a trained model can go back to a less compressed option, short of the original."""
    method: str = field(default="", kw_only=True)
    """The name of the compression method that offers it."""

    @property
    def kind(self) -> str:
        return "setting"

    @property
    def uncompressed(self) -> int:
        """The option that is nearest to the original model."""
        return self.options[-1]

    @property
    def in_int8(self) -> int:
        """The option that plain int8 takes."""
        return self.uncompressed

    def factor(self, cost: Cost, point: Point) -> float:
        return self.cost_factors.get(cost, {}).get(point.get(self.name, self.uncompressed), 1.0)

    def capacity(self, option: int) -> int:
        """How much of the model an option leaves to training."""
        return option

    def can_follow(self, option: int, trained: int) -> bool:
        """Whether a model that was trained with one option can go on with another."""
        if self.reversible and option != self.uncompressed:
            return True
        return self.capacity(option) <= self.capacity(trained)

    def write(self, option: int, edits: Edits) -> None:
        if option != self.uncompressed:
            edits.settings[self.name] = option

    def read(self, policy: Policy) -> int | None:
        """The option that is most like what a policy has, if it says."""
        return self._nearest(policy.settings[self.name]) if self.name in policy.settings else None

    def _nearest(self, wanted: float) -> int:
        return min(self.options, key=lambda option: abs(option - wanted))


@dataclass(frozen=True)
class WidthChoice(CompressionChoice):
    """The width of a group of coupled channels, or the removal of a block, or both."""

    layer: str
    group: str | None = None
    block: str | None = None
    units: Mapping[str, int] = field(default_factory=dict, hash=False)
    """The layers whose outputs are just the group's channels, each with those that it has for a step of the width."""

    @property
    def kind(self) -> str:
        return "width"

    @property
    def narrower(self) -> list[int]:
        """The widths that cut the group and leave it in place."""
        return [width for width in self.options[:-1] if width != REMOVED]

    def write(self, option: int, edits: Edits) -> None:
        if self.block and option == REMOVED:
            edits.removed_blocks.append(self.block)
        elif self.group:
            edits.widths[self.group] = option

    def read(self, policy: Policy) -> int | None:
        if self.block in policy.removed_blocks:
            return REMOVED
        # The group's own layer may have gone with a removed block.
        layer = next((name for name in self.units if name in policy.layers), None)
        if layer is None:
            return None
        wanted = policy.layers[layer].channels / self.units[layer]
        return min([*self.narrower, self.uncompressed], key=lambda width: abs(width - wanted))


@dataclass(frozen=True)
class FormatChoice(CompressionChoice):
    """How one layer is stored: the bits of its weights or of its input, or its density."""

    layer: str
    attribute: Literal["bits", "activation_bits", "density", "factors"]
    activation_bits: int = INT8
    """Of a layer whose weights this quantizes, unless another choice sets them."""

    @property
    def kind(self) -> str:
        return self.attribute

    @property
    def in_int8(self) -> int:
        return max(self.options, key=self.capacity)

    def capacity(self, option: int) -> int:
        # Float and int8 train alike.
        return min(option, INT8) if self.attribute == "bits" else option

    def write(self, option: int, edits: Edits) -> None:
        edits.formats[self.layer][self.attribute] = option
        if self.attribute == "bits":
            edits.formats[self.layer].setdefault("activation_bits", self.activation_bits)

    def read(self, policy: Policy) -> int | None:
        if (layer := policy.layers.get(self.layer)) is None:
            return None
        if self.attribute == "density":
            return self._nearest(DENSE * (1 - layer.sparsity))
        return self._nearest(getattr(layer, self.attribute))


@dataclass(frozen=True)
class FactorsChoice(FormatChoice):
    """The size of a layer's low-rank factors, as a percentage of its MACs."""

    attribute: Literal["factors"] = "factors"

    def write(self, option: int, edits: Edits) -> None:
        if option != WHOLE:
            edits.factors[self.layer] = option

    def read(self, policy: Policy) -> None:
        """Always None: a rank says little without the layer's inputs, which only the space knows."""
