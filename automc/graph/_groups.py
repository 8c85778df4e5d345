"""Gathers coupled channels into groups, each of which has one width to choose."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from automc.core import Surgery
from automc.graph._lanes import Ids, LaneMap

Key = TypeVar("Key")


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


def find_groups(lanes: LaneMap) -> tuple[dict[str, Group], dict[str, str]]:
    """The groups, and for each layer that is in none, the reason."""
    fixed = lanes.fixed()
    tensors = _positions(lanes, lanes.tensors)
    outputs, inputs = _positions(lanes, lanes.layer_outputs), _positions(lanes, lanes.layer_inputs)
    owners: dict[int, list[tuple[object, int]]] = {}
    for key, positions in tensors.items():
        for root, indices in positions.items():
            owners.setdefault(root, []).append((key, len(indices)))

    groups: dict[str, Group] = {}
    for name, positions in outputs.items():
        roots = list(positions)
        alike = all(root not in fixed and owners[root] == owners[roots[0]] for root in roots)
        named = any(name in group.producers for group in groups.values())
        if alike and not named and len(roots) > 1:
            groups[name] = Group(name, len(roots), _rows(tensors, roots), _rows(outputs, roots), _rows(inputs, roots))

    grouped = {name for group in groups.values() for name in group.producers}
    return groups, {
        name: next((fixed[root] for root in positions if root in fixed), "its channels are not all coupled alike")
        for name, positions in outputs.items()
        if name not in grouped
    }


def narrowing(removed: Mapping[Group, Ids], shapes: Mapping[str, tuple[int, ...]]) -> Surgery:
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
    return Surgery(kept, counts=counts)


def _positions(lanes: LaneMap, table: Mapping[Key, Ids]) -> dict[Key, dict[int, list[int]]]:
    """For each entry of a table, where in it each root lies."""
    positions: dict[Key, dict[int, list[int]]] = {key: {} for key in table}
    for key, ids in table.items():
        for index, root in enumerate(lanes.roots(ids).tolist()):
            positions[key].setdefault(root, []).append(index)
    return positions


def _rows(table: Mapping[Key, dict[int, list[int]]], roots: list[int]) -> dict[Key, Ids]:
    return {key: np.array([found[root] for root in roots]) for key, found in table.items() if roots[0] in found}
