"""A model's structure, as plain values: its layers, its groups of coupled channels and its residual blocks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod

import numpy as np
from numpy.typing import NDArray

from automc.core._artifact import PruningPlan

Ids = NDArray[np.int64]


@dataclass(frozen=True)
class Layer:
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

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.inputs

    @property
    def over_sequence(self) -> bool:
        return bool(self.positions) and not self.kernel

    def weights(self, inputs: int, outputs: int) -> int:
        return outputs * (1 if self.depthwise else inputs // self.groups) * prod(self.kernel)

    def macs(self, inputs: int, outputs: int) -> int:
        return round(self.weights(inputs, outputs) * prod(self.positions) * self.repeats)


@dataclass(frozen=True, eq=False)
class Group:
    """Each array has a row for each of the group's channels, which lists the indices that the channel owns."""

    name: str
    """The first layer whose outputs are exactly these channels."""
    width: int
    tensors: dict[tuple[str, int], Ids]
    """By parameter or buffer, and axis."""
    producers: dict[str, Ids]
    readers: dict[str, Ids]
    counts: dict[str, int] = field(default_factory=dict)
    """The attributes that must shrink with it, such as a number of heads, and their values."""

    @property
    def unit(self) -> int:
        """The channels that the group's own layer loses with each step of its width: one from each equal part."""
        return self.producers[self.name].shape[1]

    @property
    def narrowest(self) -> int:
        """With one channel in each part, a grouped convolution would turn into a depthwise one."""
        return min(self.unit, 2)


@dataclass(frozen=True)
class Block:
    """A residual block that can be removed."""

    name: str
    layers: tuple[str, ...]
    removal: PruningPlan


@dataclass(frozen=True)
class Structure:
    layers: dict[str, Layer]
    """In the order in which they run."""
    groups: dict[str, Group]
    blocks: dict[str, Block]
    branch_ends: frozenset[str]
    """The layers whose output is added to a shortcut."""
    features: dict[str, str]
    """The modules that end the last stages, each with a layer that has the same channels."""
    left_whole: dict[str, str]
    shapes: dict[str, tuple[int, ...]]

    def surgery(self, removed_channels: Mapping[str, Ids], removed_blocks: tuple[str, ...]) -> PruningPlan:
        surgery = narrowing({self.groups[name]: channels for name, channels in removed_channels.items()}, self.shapes)
        for name in removed_blocks:
            surgery = surgery.then(self.blocks[name].removal)
        return surgery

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


def narrowing(removed: Mapping[Group, Ids], shapes: Mapping[str, tuple[int, ...]]) -> PruningPlan:
    """The surgery that takes the given channels out of each group."""
    doomed: dict[tuple[str, int], list[int]] = {}
    for group, channels in removed.items():
        for key, rows in group.tensors.items():
            doomed.setdefault(key, []).extend(rows[channels].ravel().tolist())
    kept: dict[str, dict[int, tuple[int, ...]]] = {}
    for (name, axis), indices in doomed.items():
        if indices:
            kept.setdefault(name, {})[axis] = tuple(np.delete(np.arange(shapes[name][axis]), indices).tolist())
    counts = {
        name: value - value // group.width * len(channels)
        for group, channels in removed.items()
        for name, value in group.counts.items()
    }
    return PruningPlan(kept, counts=counts)
