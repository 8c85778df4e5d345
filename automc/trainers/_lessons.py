"""The endless stream of training batches, with the teacher's answers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from automc.data import Split

# The teacher costs up to half as much as the student's step. For a few passes its answer for the plain example will
# do; after that, the student has more to learn from answers for the very crops that it sees.
_PASSES_FROM_MEMORY = 10
# Batches are made several at a time, so that the teacher's threads and the student's seldom take turns.
_CHUNK_BYTES = 8_000_000
_MOST_BATCHES_IN_A_CHUNK = 16


class Predictor(Protocol):
    def predict(self, inputs: Any) -> list[Tensor]: ...


@dataclass(frozen=True)
class Lesson:
    inputs: Any
    targets: Tensor
    taught: list[Tensor] | None


class Teacher:
    """The original model, with a memory of its answers for the training set."""

    def __init__(self, model: Predictor, split: Split) -> None:
        self.model, self.split = model, split
        self._known = torch.zeros(len(split), dtype=torch.bool)
        self._answers: list[Tensor] = []

    def recall(self, rows: Tensor) -> list[Tensor]:
        if len(new := rows[~self._known[rows]].unique()):
            outputs = self.model.predict(self.split.batch(new)[0])
            self._answers = self._answers or [
                output.new_empty(len(self.split), *output.shape[1:]) for output in outputs
            ]
            for answers, output in zip(self._answers, outputs, strict=True):
                answers[new] = output
            self._known[new] = True
        return [answers[rows] for answers in self._answers]


def lessons(
    split: Split, teacher: Teacher | None, batch_size: int, seed: int, start: int, rank: int, workers: int
) -> Iterator[Lesson]:
    """This worker's share of each global batch, from `start` examples into the stream that `seed` gives.

    The first pass is not augmented: an example that is seen for the first time cannot have been memorised.
    """
    example_bytes = sum(tensor.nbytes for tensor in tree_leaves(split.batch(torch.arange(1))[0]))
    batches = min(max(_CHUNK_BYTES // (example_bytes * batch_size), 1), _MOST_BATCHES_IN_A_CHUNK)
    own = torch.arange(batches * batch_size).view(batches, batch_size)[:, rank::workers]
    position = start
    for rows in _shuffled(len(split), batches * batch_size, seed, start):
        passes = position // len(split)
        draws = [torch.Generator().manual_seed(seed + position) if passes else None for _ in range(2)]
        inputs, targets = split.batch(rows, draws[0])
        taught = None
        if teacher and split.augmentations and passes >= _PASSES_FROM_MEMORY:
            taught = teacher.model.predict(_take(teacher.split.batch(rows, draws[1])[0], own.flatten()))
        elif teacher:
            taught = teacher.recall(rows[own.flatten()])
        for index, mine in enumerate(own):
            answers = slice(index * len(mine), (index + 1) * len(mine))
            yield Lesson(_take(inputs, mine), targets[mine], taught and _take(taught, answers))
        position += len(rows)


def _take(nest: Any, rows: Tensor | slice) -> Any:
    return tree_map(lambda tensor: tensor[rows], nest)


def _shuffled(examples: int, count: int, seed: int, start: int) -> Iterator[Tensor]:
    """Rows, `count` at a time, from one shuffled pass after another."""
    passes, skip = divmod(start, examples)
    rows = torch.empty(0, dtype=torch.int64)
    while True:
        while len(rows) < count:
            order = torch.randperm(examples, generator=torch.Generator().manual_seed(seed * 7919 + passes))
            rows, passes, skip = torch.cat([rows, order[skip:]]), passes + 1, 0
        yield rows[:count]
        rows = rows[count:]
