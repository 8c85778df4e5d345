import numpy as np

from automc.controllers._coordinates import Coordinates, decode, encode
from automc.core import Choice, Space


def clip(space: Space, proposal: Coordinates, worth: np.ndarray, rng: np.random.Generator) -> Coordinates:
    """Compress a proposal until its load is at most 1. Where no way to do so is found, it stays as it is.

    `worth` is, for each dimension, what its load is thought to buy. The least worthwhile is given up first.
    """
    draft = _Draft(space, proposal)
    while draft.load > 1 and _lower(draft, worth):
        pass
    if draft.load <= 1:
        return tuple(draft.coordinates)

    # No single change helps, but several might: a lone int8 layer among float ones pays for two conversions.
    start = encode(space.dimensions, space.start)
    smallest = [0 if index in draft.ordered else value for index, value in enumerate(proposal)]
    for anchor in (start, smallest):
        if space.load(decode(space.dimensions, anchor)) <= 1:
            draft = _Draft(space, proposal)
            for index in map(int, rng.permutation(len(anchor))):
                if draft.load > 1:
                    draft.set(index, anchor[index])
            return tuple(draft.coordinates)
    return proposal


class _Draft:
    """A point under revision, with its load."""

    def __init__(self, space: Space, coordinates: Coordinates) -> None:
        self._space = space
        self._point = decode(space.dimensions, coordinates)
        self.coordinates = list(coordinates)
        self.load = space.load(self._point)
        self.ordered = [i for i, each in enumerate(space.dimensions) if isinstance(each, Choice) and each.ordered]

    def load_with(self, index: int, coordinate: int) -> float:
        return self._space.load(self._point | decode([self._space.dimensions[index]], [coordinate]))

    def set(self, index: int, coordinate: int) -> None:
        self.coordinates[index] = coordinate
        self._point |= decode([self._space.dimensions[index]], [coordinate])
        self.load = self._space.load(self._point)


def _lower(draft: _Draft, worth: np.ndarray) -> bool:
    """Lower each dimension at most once, until the load fits. False if none could be."""
    moves = {}
    for index in draft.ordered:
        for option in reversed(range(draft.coordinates[index])):
            if (saving := draft.load - draft.load_with(index, option)) > 0:
                moves[index] = option, saving
                break
    lowered = False
    while moves and draft.load > 1:
        # What a move saves beyond the excess is wasted.
        index = min(moves, key=lambda index: worth[index] * max(1, moves[index][1] / (draft.load - 1)))
        option, _ = moves.pop(index)
        if draft.load_with(index, option) < draft.load:
            draft.set(index, option)
            lowered = True
    return lowered
