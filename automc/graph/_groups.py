"""Gathers coupled channels into groups, each of which has one width to choose."""

from collections.abc import Mapping
from typing import Generic, TypeVar

import numpy as np

from automc.core import Group
from automc.graph._channels import ChannelMap, Ids

Key = TypeVar("Key")


def find_groups(channels: ChannelMap) -> tuple[dict[str, Group], dict[str, str]]:
    """The groups, and for each layer that is in none, the reason."""
    fixed = channels.fixed()
    normalised = {root for ids in channels.normalised.values() for root in channels.roots(ids).tolist()}
    tensors, outputs = _Index(channels, channels.tensors), _Index(channels, channels.layer_outputs)
    inputs = _Index(channels, channels.layer_inputs)
    roots_of = {name: list(dict.fromkeys(channels.roots(ids).tolist())) for name, ids in channels.layer_outputs.items()}
    groups: dict[str, Group] = {}
    grouped: set[str] = set()
    for name, roots in roots_of.items():
        if name not in grouped and len(roots) > 1 and fixed.keys().isdisjoint(roots) and tensors.are_alike(roots):
            rows = tensors.rows(roots), outputs.rows(roots), inputs.rows(roots)
            groups[name] = Group(name, len(roots), *rows, normalised=roots[0] in normalised)
            grouped.update(groups[name].producers)
    return groups, {
        name: next((fixed[root] for root in roots if root in fixed), "its channels are not all coupled alike")
        for name, roots in roots_of.items()
        if name not in grouped
    }


class _Index(Generic[Key]):
    """A table of channel ids, inverted: for each root, the entries that hold it, and where."""

    def __init__(self, channels: ChannelMap, table: Mapping[Key, Ids]) -> None:
        self._places: dict[int, dict[Key, list[int]]] = {}
        for key, ids in table.items():
            for index, root in enumerate(channels.roots(ids).tolist()):
                self._places.setdefault(root, {}).setdefault(key, []).append(index)

    def are_alike(self, roots: list[int]) -> bool:
        """Whether each root has as many indices as the others, in the same entries."""
        first, *others = ({key: len(indices) for key, indices in self._places[root].items()} for root in roots)
        return all(other == first for other in others)

    def rows(self, roots: list[int]) -> dict[Key, Ids]:
        return {key: np.array([self._places[root][key] for root in roots]) for key in self._places.get(roots[0], ())}
