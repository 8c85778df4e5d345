"""A model's structure, as plain values: its layers, its groups of coupled channels and its residual blocks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import PlainSerializer, PlainValidator

from automc.core._artifact import PruningPlan
from automc.core._policy import Policy

# The multiples of channels that convolution kernels work on, each with the rank from which it is worth keeping to.
_RANK_STEPS = {16: 64, 8: 16, 4: 8, 1: 0}


def _parse_indices(rows: list[list[int]]) -> Any:
    import numpy as np  # `import automc` must stay quick.

    return np.array(rows, dtype=np.int64)


def _parse_tensor_axis(text: str) -> tuple[str, int]:
    name, _, axis = text.rpartition(":")
    return name, int(axis)


if TYPE_CHECKING:
    import numpy as np

    Indices = np.typing.NDArray[np.int64]
else:
    Indices = Annotated[Any, PlainValidator(_parse_indices), PlainSerializer(lambda rows: rows.tolist())]
TensorAxis = Annotated[
    tuple[str, int], PlainValidator(_parse_tensor_axis), PlainSerializer(lambda key: f"{key[0]}:{key[1]}")
]
"""The name of a parameter or a buffer, and one of its axes."""


@dataclass(frozen=True)
class Layer:
    """A convolution or a linear layer.

    A transposed convolution is described as the ordinary one that does the same work: at its input's positions, with
    a stride of 1.
    """

    name: str
    inputs: int
    outputs: int
    groups: int
    kernel: tuple[int, ...]
    """Empty for a linear layer."""
    stride: tuple[int, ...]
    positions: tuple[int, ...]
    """The shape of one example's output, without its channels."""
    calls: int
    repeats: float
    """Its work for an example, as a multiple of that on `positions`: it may run on several levels, or regions."""
    norm: str | None
    """The batch normalisation that alone reads its output."""
    feeds: tuple[str, ...]
    """The nearest layers that its output reaches."""
    transposed: bool = False
    tied: bool = False
    """Whether something else uses its weight or its bias too, or it takes its bias from elsewhere."""

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.inputs

    @property
    def over_sequence(self) -> bool:
        return bool(self.positions) and not self.kernel

    @property
    def can_factorise(self) -> bool:
        """Whether it could be a vertical and a horizontal convolution. A patch embedding counts as a linear layer."""
        is_spatial = len(self.kernel) == 2 and min(self.kernel) > 1 and self.kernel != self.stride
        return is_spatial and self.groups == 1 and not (self.transposed or self.tied)

    def full_rank(self, inputs: int, outputs: int) -> int:
        return min(inputs * self.kernel[0], outputs * self.kernel[1])

    def rank_for(self, inputs: int, outputs: int, share: float) -> int:
        """The rank whose factors take about this share of the MACs."""
        rank = share * self.macs(inputs, outputs) / self.macs(inputs, outputs, 1)
        step = next(step for step, least in _RANK_STEPS.items() if rank >= least)
        return max(round(rank / step) * step, 1)

    def weights(self, inputs: int, outputs: int, rank: int | None = None) -> int:
        if rank:
            return rank * (inputs * self.kernel[0] + outputs * self.kernel[1])
        return outputs * (1 if self.depthwise else inputs // self.groups) * prod(self.kernel)

    def macs(self, inputs: int, outputs: int, rank: int | None = None) -> int:
        if rank:  # The vertical factor comes before the horizontal stride.
            inputs *= self.stride[1]
        return round(self.weights(inputs, outputs, rank) * prod(self.positions) * self.repeats)


@dataclass(frozen=True, eq=False)
class Group:
    """Coupled channels, which have one width to choose.

    Each array has a row for each of the group's channels, which lists the indices that the channel owns.
    """

    name: str
    """The first layer whose outputs are exactly these channels."""
    width: int
    tensors: dict[TensorAxis, Indices]
    producers: dict[str, Indices]
    readers: dict[str, Indices]
    counts: dict[str, int] = field(default_factory=dict)
    """The attributes that must shrink with it, such as a number of heads, and their values."""
    normalised: bool = False
    """Whether a layer norm runs over its channels, so that removing one changes the others."""

    @property
    def unit(self) -> int:
        """The channels that the group's own layer loses with each step of its width: one from each equal part."""
        return self.producers[self.name].shape[1]

    @property
    def narrowest(self) -> int:
        """The least width that the group may have.

        With one channel in each part, a grouped convolution would turn into a depthwise one.
        """
        return min(self.unit, 2)


@dataclass(frozen=True)
class Block:
    """A residual block that can be removed."""

    name: str
    layers: tuple[str, ...]
    removal: PruningPlan


@dataclass(frozen=True)
class Feature:
    """Where the channels lie in a module's output, at which a pruned model can be compared with the original."""

    axis: int
    """1 for a feature map, and -1 for a transformer's hidden states."""
    tensor: TensorAxis
    """One that has just these channels, and that is in no removable block."""

    def kept(self, plan: PruningPlan) -> tuple[int, ...] | None:
        """The original's channels that a plan leaves; None if it leaves all."""
        name, axis = self.tensor
        return plan.kept.get(name, {}).get(axis)


@dataclass(frozen=True)
class Structure:
    """What can be pruned in a model, and why the rest cannot."""

    layers: dict[str, Layer]
    """In the order in which they run."""
    groups: dict[str, Group]
    blocks: dict[str, Block]
    branch_ends: frozenset[str]
    """The layers whose output is added to a shortcut."""
    features: dict[str, Feature]
    """By the module that returns each."""
    left_whole: dict[str, str]
    """The reason for each layer that is in no group, and for whatever else holds weights or does MACs."""
    shapes: dict[str, tuple[int, ...]]
    """Those of the parameters and buffers."""
    layer_norms: dict[str, int] = field(default_factory=dict)
    """The modules that normalise over the channels of a group, each with the axis that those lie on."""
    complete: bool = True
    """False if time ran out before every group and block was checked."""

    @property
    def is_mlp(self) -> bool:
        """Whether every layer is a linear one that reads a single vector for each example."""
        return bool(self.layers) and not any(layer.kernel or layer.positions for layer in self.layers.values())

    def plan(self, removed_channels: Mapping[str, Indices], removed_blocks: Iterable[str]) -> PruningPlan:
        """The plan that takes the given channels out of the named groups, and removes the named blocks."""
        plan = narrowing({self.groups[name]: channels for name, channels in removed_channels.items()}, self.shapes)
        removals = (self.blocks[name].removal.skipped for name in removed_blocks)
        return replace(plan, skipped={name: returns for skipped in removals for name, returns in skipped.items()})

    def widths(self, group_widths: Mapping[str, int]) -> dict[str, list[int]]:
        """Each layer's input and output channels, once the named groups have these widths."""
        widths = {name: [layer.inputs, layer.outputs] for name, layer in self.layers.items()}
        for name, width in group_widths.items():
            group = self.groups[name]
            if width < group.width:
                for side, members in enumerate((group.readers, group.producers)):
                    for layer, rows in members.items():
                        widths[layer][side] -= (group.width - width) * rows.shape[1]
        return widths

    def units(self, name: str) -> dict[str, int]:
        """The layers whose outputs are just a group's channels, each with those that it has for a step of the width."""
        producers = self.groups[name].producers
        return {layer: rows.shape[1] for layer, rows in producers.items() if rows.size == self.layers[layer].outputs}

    def width_in(self, policy: Policy, name: str) -> int:
        """The width that a policy gives a group. The group's own layer may have gone with a removed block."""
        units = {name: self.groups[name].unit} | self.units(name)
        widths = (policy.layers[layer].channels // unit for layer, unit in units.items() if layer in policy.layers)
        return next(widths, self.groups[name].width)


def narrowing(removed: Mapping[Group, Indices], shapes: Mapping[str, tuple[int, ...]]) -> PruningPlan:
    """The plan that takes the given channels out of each group."""
    dropped: dict[tuple[str, int], set[int]] = {}
    for group, channels in removed.items():
        for key, rows in group.tensors.items():
            dropped.setdefault(key, set()).update(rows[channels].ravel().tolist())
    kept: dict[str, dict[int, tuple[int, ...]]] = {}
    for (name, axis), indices in dropped.items():
        if indices:
            kept.setdefault(name, {})[axis] = tuple(
                index for index in range(shapes[name][axis]) if index not in indices
            )
    counts = {
        name: value - value // group.width * len(channels)
        for group, channels in removed.items()
        for name, value in group.counts.items()
    }
    return PruningPlan(kept, counts=counts)
