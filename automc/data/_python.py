import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map

from automc.core import InputError
from automc.data._batches import batches, unpack
from automc.data._examples import Examples
from automc.data._memory import require_memory


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the generators that a user's transforms draw from, and put them back afterwards."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def read_python(source: Any, name: str, unlabelled: bool) -> Examples:
    """Materialise a Dataset, a DataLoader or an iterable of (inputs, target)."""
    where = f"The {name} data"
    labels: list[Any] = []
    pictures: list[Image.Image] = []
    parts: list[Any] = []
    size = 0
    try:
        stream, count = batches(source)
        for batch in stream:
            inputs, targets = unpack(batch)
            targets = [None] * len(inputs) if targets is None else targets
            if isinstance(inputs, list) and isinstance(inputs[0], Image.Image):
                pictures += inputs
                size += sum(4 * image.width * image.height for image in inputs)
            else:
                parts.append(tree_map(_array, inputs))
                _check_shapes(parts[-1], parts[0], len(targets))
                size += sum(array.nbytes for array in tree_leaves(parts[-1]))
            first = not labels
            labels += map(_label, targets)
            if count is None or first:
                require_memory(size * (count or len(labels)) // len(labels), "Use fewer or smaller examples.")
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except Exception as error:
        raise InputError(f"{where} failed after {len(labels)} examples: {type(error).__name__}: {error}") from error

    def locate(row: int) -> str:
        return f"{where}, row {row}"

    columns = {} if unlabelled or all(label is None for label in labels) else {"": labels}
    if not parts:
        return Examples(len(labels), columns, locate, lambda: iter(pictures))
    return Examples(len(labels), columns, locate, arrays=tree_map(lambda *arrays: np.concatenate(arrays), *parts))


def _array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        raise InputError(f"inputs must be PIL images or tensors, but they hold a {type(leaf).__name__}")
    array = leaf.numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf
    # Always a copy, since a loader may reuse its buffer for the next batch.
    return (array.transpose(0, 2, 3, 1) if array.ndim == 4 else array).copy()


def _check_shapes(part: Any, first: Any, count: int) -> None:
    def check(array: np.ndarray, reference: np.ndarray) -> None:
        if array.shape[:1] != (count,):
            raise InputError(f"a batch of {count} targets has inputs of shape {array.shape}; its first axis must match")
        if array.shape[1:] != reference.shape[1:]:
            raise InputError("the inputs change shape between batches. Resize or pad them all to one shape")

    tree_map(check, part, first)


def _label(target: Any) -> Any:
    return target.squeeze().tolist() if isinstance(target, torch.Tensor | np.ndarray | np.generic) else target
