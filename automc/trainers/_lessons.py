"""The endless stream of training batches, with the teacher's answers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.data import Split, take

# The teacher costs up to half as much as the student's step, so its answers for plain examples are remembered.
# They say so much about each example that a student takes several passes to run out of things to learn from them.
_PASSES_FROM_MEMORY = 3
_MEMORY_BYTES = 1_000_000_000
# Blended images shift the batch statistics, so training ends on plain ones.
_BLENDING_ENDS = 0.8
# Batches are made several at a time, so that the teacher's threads and the student's seldom take turns.
_CHUNK_BYTES = 4_000_000
_MOST_BATCHES_IN_A_CHUNK = 8


class Predictor(Protocol):
    def predict(self, inputs: Any) -> list[Tensor]: ...


@dataclass(frozen=True)
class Batch:
    inputs: Any
    targets: Any
    taught: list[Tensor] | None
    size: int

    def parts(self, count: int, device: str) -> Iterator["Batch"]:
        """Each has two examples or more, which batch normalisation needs."""
        for rows in torch.arange(self.size).tensor_split(max(min(count, self.size // 2), 1)):
            span = slice(int(rows[0]), int(rows[-1]) + 1)
            nests = (nest if nest is None else take(nest, span) for nest in (self.inputs, self.targets, self.taught))
            inputs, targets, taught = tree_map_only(Tensor, lambda tensor: tensor.to(device), tuple(nests))
            yield Batch(inputs, targets, taught, len(rows))


class Teacher:
    """The original model. It answers with its outputs, followed by its feature maps."""

    def __init__(self, model: Predictor, split: Split, memory: int = _MEMORY_BYTES, maps: int = 0) -> None:
        self.model, self.split = model, split
        answers = model.predict(split.batch(torch.arange(1))[0])
        # Feature maps are large. Outputs such as coordinates need their digits.
        kinds = [answer.dtype for answer in answers[: len(answers) - maps]] + [torch.bfloat16] * maps
        needed = len(split) * sum(kind.itemsize * answer.numel() for kind, answer in zip(kinds, answers, strict=True))
        self.remembers = needed <= min(memory, _MEMORY_BYTES)
        self.nbytes = needed * self.remembers
        rows = len(split) * self.remembers
        self._answers = [
            torch.empty(rows, *answer.shape[1:], dtype=kind) for kind, answer in zip(kinds, answers, strict=True)
        ]
        self._known = torch.zeros(rows, dtype=torch.bool)

    def recall(self, rows: Tensor) -> list[Tensor]:
        if len(new := rows[~self._known[rows]].unique()):
            for answers, output in zip(self._answers, self.split.answered_by(self.model.predict, new), strict=True):
                answers[new] = output.to(answers.dtype)
            self._known[new] = True
        return [answers[rows] for answers in self._answers]


def lessons(
    split: Split,
    teacher: Teacher | None,
    batch_size: int,
    seed: int,
    start: int,
    rank: int,
    workers: int,
    progress: Callable[[], float],
) -> Iterator[Batch]:
    """This worker's share of each global batch, from `start` examples into the stream that `seed` gives.

    The first pass is not augmented, since an example that is seen for the first time cannot have been memorised.
    Nor are the passes that the teacher answers from memory. After those, a teacher is shown blended images: it is
    too sure of its own training set to teach what it does with a new image (Beyer et al., 2022).
    """
    example_bytes = sum(tensor.nbytes for tensor in tree_leaves(split.batch(torch.arange(1))[0]))
    batches = min(max(_CHUNK_BYTES // (example_bytes * batch_size), 1), _MOST_BATCHES_IN_A_CHUNK)
    own = torch.arange(batches * batch_size).view(batches, batch_size).tensor_split(workers, 1)[rank]
    remembered = teacher is not None and teacher.remembers
    position = start
    for rows in _shuffled(split, batches * batch_size, seed, start):
        augmented = bool(split.augmentations) and position // len(split) >= (_PASSES_FROM_MEMORY if remembered else 1)
        augmented &= teacher is None or progress() < _BLENDING_ENDS
        draws = [torch.Generator().manual_seed(seed + position) if augmented else None for _ in range(2)]
        rows = rows[split.cheapest_order(rows)]
        inputs, targets = _shown(split, rows, draws[0]) if teacher else split.batch(rows, draws[0])
        taught = None
        if teacher and remembered and not augmented:
            taught = teacher.recall(rows[own.flatten()])
        elif teacher:
            taught = teacher.model.predict(take(_shown(teacher.split, rows, draws[1])[0], own.flatten()))
        for index, mine in enumerate(own):
            answers = slice(index * len(mine), (index + 1) * len(mine))
            yield Batch(
                split.trimmed(take(inputs, mine)), take(targets, mine), taught and take(taught, answers), len(mine)
            )
        position += len(rows)


def _shown(split: Split, rows: Tensor, generator: torch.Generator | None) -> tuple[Any, Tensor]:
    return split.mixup(rows, generator) if generator else split.batch(rows)


def _shuffled(split: Split, count: int, seed: int, start: int) -> Iterator[Tensor]:
    """Rows, `count` at a time, from one shuffled pass after another."""
    passes, skip = divmod(start, len(split))
    rows = torch.empty(0, dtype=torch.int64)
    while True:
        while len(rows) < count:
            order = split.shuffled(torch.Generator().manual_seed(seed * 7919 + passes))
            rows, passes, skip = torch.cat([rows, order[skip:]]), passes + 1, 0
        yield rows[:count]
        rows = rows[count:]
