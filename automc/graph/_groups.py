"""Gathers coupled channels into groups, each of which has one width to choose."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from automc.core import Group
from automc.graph._channels import Ids, LaneMap

Key = TypeVar("Key")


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


def _positions(lanes: LaneMap, table: Mapping[Key, Ids]) -> dict[Key, dict[int, list[int]]]:
    """For each entry of a table, where in it each root lies."""
    positions: dict[Key, dict[int, list[int]]] = {key: {} for key in table}
    for key, ids in table.items():
        for index, root in enumerate(lanes.roots(ids).tolist()):
            positions[key].setdefault(root, []).append(index)
    return positions


def _rows(table: Mapping[Key, dict[int, list[int]]], roots: list[int]) -> dict[Key, Ids]:
    return {key: np.array([found[root] for root in roots]) for key, found in table.items() if roots[0] in found}
