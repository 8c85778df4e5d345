"""What every runtime does alike with an open file: name its inputs, and cut any number of examples into batches."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves

Feed = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Batches:
    """Batches of different shapes, such as short and long texts, that one open file is timed on in turn."""

    each: tuple[Any, ...]


class Runner(ABC):
    """An open file. A runtime implements `run`, for one batch of named arrays."""

    usual_batch_size = 16
    """What `predict` cuts its inputs into, if the file takes any."""
    parallel_batches = 1
    """How many batches run at once."""

    def __init__(self, names: Sequence[str], batch_size: int | None) -> None:
        """`batch_size` is None for a file that takes any."""
        self.input_names, self.batch_size = names, batch_size

    @abstractmethod
    def run(self, feed: Feed) -> list[NDArray[Any]]: ...

    def feed(self, inputs: Any) -> Feed:
        by_name = isinstance(inputs, Mapping) and all(name in inputs for name in self.input_names)
        tensors = [inputs[name] for name in self.input_names] if by_name else tree_leaves(inputs)
        return {name: tensor.contiguous().numpy() for name, tensor in zip(self.input_names, tensors, strict=True)}

    def batches(self, inputs: Any, size: int | None = None) -> Iterator[list[NDArray[Any]]]:
        """The outputs for each batch. A file with a fixed batch size gets a last batch filled up with repeats."""
        feed, count = self.feed(inputs), len(tree_leaves(inputs)[0])
        size = self.batch_size or size or self.usual_batch_size
        order = np.arange(count + (-count % size if self.batch_size else 0)) % count

        def run_from(start: int) -> list[NDArray[Any]]:
            rows = order[start : start + size]
            outputs = self.run({name: array[rows] for name, array in feed.items()})
            # A bare `squeeze()` in the model takes the batch axis from a batch of one.
            return [output[None] if len(rows) == 1 and output.shape[:1] != (1,) else output for output in outputs]

        if self.parallel_batches == 1:
            yield from map(run_from, range(0, count, size))
            return
        with ThreadPoolExecutor(self.parallel_batches) as pool:
            yield from pool.map(run_from, range(0, count, size))

    def predict(self, inputs: Any) -> list[Tensor]:
        """Every output of the file, for any number of examples."""
        count = len(tree_leaves(inputs)[0])
        return [torch.from_numpy(np.concatenate(output)[:count]) for output in zip(*self.batches(inputs), strict=True)]
