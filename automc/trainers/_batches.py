"""The endless stream of training batches, with the teacher's outputs."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.data import Split, take
from automc.trainers._teacher import Teacher

# The teacher costs up to half as much as the student's step, so its outputs for plain examples are cached.
# They say so much about each example that a student takes several epochs to run out of things to learn from them.
_CACHED_EPOCHS = 3
# Mixup shifts the batch statistics, so training ends on plain examples.
_MIXUP_ENDS = 0.8
# Batches are made several at a time, so that the teacher's threads and the student's seldom take turns.
# Texts are sorted by length within such a chunk, which saves most of their padding.
_CHUNK_BYTES = 4_000_000
_MOST_BATCHES_IN_A_CHUNK = 16


@dataclass(frozen=True)
class Batch:
    """One worker's examples for one step."""

    inputs: Any
    targets: Any
    teacher_outputs: list[Tensor] | None
    size: int
    token_mask: Tensor | None = None

    @property
    def fields(self) -> list[Any]:
        """All that has a row for each example."""
        return [self.inputs, self.targets, self.teacher_outputs, self.token_mask]

    @staticmethod
    def of(fields: list[Any], size: int) -> "Batch":
        inputs, targets, teacher_outputs, token_mask = fields
        return Batch(inputs, targets, teacher_outputs, size, token_mask)

    def parts(self, count: int, device: str) -> Iterator["Batch"]:
        """Splits it for gradient accumulation. Each part has two examples or more, which batch norms need."""
        for rows in torch.arange(self.size).tensor_split(max(min(count, self.size // 2), 1)):
            span = slice(int(rows[0]), int(rows[-1]) + 1)
            part = [None if field is None else take(field, span) for field in self.fields]
            yield Batch.of(_moved(part, device), len(rows))


def batches(
    split: Split,
    teacher: Teacher | None,
    batch_size: int,
    seed: int,
    start: int,
    rank: int,
    workers: int,
    progress: Callable[[], float],
    device: str = "cpu",
) -> Iterator[Batch]:
    """This worker's share of each global batch, from `start` examples into the stream that `seed` gives.

    The first epoch is not augmented, since an example that is seen for the first time cannot have been memorised.
    Nor are the epochs that come from the teacher's cache. After those, distillation uses mixup: a teacher is too
    sure of its own training set to teach what it does with a new example (Beyer et al., 2022).

    For a GPU, a thread makes the next batches, from the second chunk on. On a CPU it would take a step's cores.
    """
    # With its index, since that thread has another current device.
    gpu = None if device == "cpu" else torch.empty(0, device=device).device
    chunks = _chunks(split, teacher, batch_size, seed, start, rank, workers, progress, gpu)
    return chain.from_iterable(_prefetched(chunks) if gpu else chunks)


def _chunks(
    split: Split,
    teacher: Teacher | None,
    batch_size: int,
    seed: int,
    start: int,
    rank: int,
    workers: int,
    progress: Callable[[], float],
    gpu: torch.device | None,
) -> Iterator[list[Batch]]:
    example_bytes = sum(tensor.nbytes for tensor in tree_leaves(split.batch(torch.arange(1))[0]))
    count = min(max(_CHUNK_BYTES // (example_bytes * batch_size), 1), _MOST_BATCHES_IN_A_CHUNK)
    own = torch.arange(count * batch_size).view(count, batch_size).tensor_split(workers, 1)[rank]
    places = own.flatten()
    plain_epochs = _CACHED_EPOCHS if teacher and teacher.caches else 1
    can_augment = split.can_mix if teacher else bool(split.augmentations)
    position = start
    for rows in _shuffled(split, count * batch_size, seed, start):
        augmented = can_augment and position // len(split) >= plain_epochs
        if teacher and progress() >= _MIXUP_ENDS:
            augmented = False
        rows = rows[split.cheapest_order(rows)]
        inputs, targets = _draw(split, rows, places, seed + position if augmented else None, mixup=teacher is not None)
        seen = None
        if teacher and teacher.split.size != split.size:
            seen, _ = _draw(teacher.split, rows, places, seed + position if augmented else None, mixup=True)
        is_cached, chunk = teacher and teacher.caches and not augmented, []
        if gpu and not is_cached and split.token_mask(inputs) is None:
            chunk = _answered_at_once(teacher, *_moved([inputs, targets, seen], gpu), *own.shape)
        else:
            for mine in torch.arange(len(places)).view(own.shape):
                own_inputs, outputs = split.trimmed(take(inputs, mine)), None
                if teacher and is_cached:
                    outputs = teacher.cached(rows[places[mine]])
                elif teacher:
                    outputs = teacher.model.predict(own_inputs if seen is None else take(seen, mine))
                chunk.append(Batch(own_inputs, take(targets, mine), outputs, len(mine), split.token_mask(own_inputs)))
        yield chunk
        position += len(rows)


def _answered_at_once(
    teacher: Teacher | None, inputs: Any, targets: Any, seen: Any, count: int, size: int
) -> list[Batch]:
    """A chunk's batches, from one call of the teacher: on a GPU, launching its kernels is most of what a call takes."""
    outputs = teacher.model.predict(inputs if seen is None else seen) if teacher else None
    spans = [slice(at * size, (at + 1) * size) for at in range(count)]
    return [Batch(take(inputs, span), take(targets, span), outputs and take(outputs, span), size) for span in spans]


def _moved(nest: Any, device: str | torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), nest)


def _prefetched(chunks: Iterator[list[Batch]]) -> Iterator[list[Batch]]:
    # The first step may capture a CUDA graph, for which it must have the GPU to itself.
    yield next(chunks)
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(chunks.__next__)
        while True:
            chunk, coming = coming.result(), thread.submit(chunks.__next__)
            yield chunk


def _draw(split: Split, rows: Tensor, places: Tensor, seed: int | None, mixup: bool) -> tuple[Any, Any]:
    """One worker's rows of a batch. Without a seed, the examples are not augmented."""
    if seed is None:
        return split.batch(rows[places])
    generator = torch.Generator().manual_seed(seed)
    return split.mixup(rows, generator, places) if mixup else split.batch(rows, generator, places)


def _shuffled(split: Split, count: int, seed: int, start: int) -> Iterator[Tensor]:
    """Rows, `count` at a time, from one shuffled epoch after another."""
    epoch, skip = divmod(start, len(split))
    rows = torch.empty(0, dtype=torch.int64)
    while True:
        while len(rows) < count:
            order = split.shuffled(torch.Generator().manual_seed(seed * 7919 + epoch))
            rows, epoch, skip = torch.cat([rows, order[skip:]]), epoch + 1, 0
        yield rows[:count]
        rows = rows[count:]
