"""Reads a user's Dataset, DataLoader or iterable into memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.data import DataLoader, Dataset

from automc.core import CustomTask, InputError
from automc.data._examples import Examples
from automc.data.readers._loaders import as_first_drawn, at_once, batches, is_indexed
from automc.data.readers._raw_targets import from_batches, from_examples, is_uneven
from automc.data.storage._store import require_memory


@dataclass
class _Gathered:
    """The batches of one split that have been read so far."""

    pictures: list[Image.Image] = field(default_factory=list)
    inputs: list[Any] = field(default_factory=list)
    targets: list[Any] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    shapes: set[tuple[tuple[int, ...], ...]] = field(default_factory=set)

    def read(self, stream: Iterable[tuple[Any, Any]], total: int | None) -> None:
        size = seen = 0
        for inputs, targets in stream:
            if isinstance(inputs, list | tuple) and isinstance(inputs[0], Image.Image):
                self.pictures += inputs
                count = len(inputs)
                size += sum(4 * image.width * image.height for image in inputs)
            else:
                self.inputs.append(tree_map(_array, inputs))
                count = _count(tree_leaves(inputs))
                self.shapes.add(tuple(tuple(leaf.shape[1:]) for leaf in tree_leaves(inputs)))
            self.targets.append(tree_map(_copied, targets))
            self.counts.append(count)
            seen += count
            size += sum(getattr(leaf, "nbytes", 0) for leaf in tree_leaves((inputs, targets)))
            if total is None or seen == count:
                require_memory(size * (total or seen) // seen, "Use fewer or smaller examples.")


def read_python(source: Any, name: str, unlabelled: bool, custom: CustomTask | None) -> Examples:
    """Materialise a Dataset, a DataLoader or an iterable of (inputs, target)."""
    where, collated = f"The {name} data", isinstance(source, DataLoader)
    unpack = (custom or CustomTask()).unpack
    found, theirs = _Gathered(), source
    try:
        if custom and custom.uses_loaders and name == "train" and collated:
            source = as_first_drawn(source)
        found.read(*batches(source, unpack))
        shapes = found.shapes
        if len(shapes) > 1 or (custom and collated and is_uneven(found.targets, found.counts)):
            found = _padded_together(source, unpack, found)
        examples = Examples(sum(found.counts), {}, lambda row: f"{where}, row {row}", shapes=frozenset(shapes))
        if found.inputs:
            examples = replace(examples, arrays=tree_map(lambda *arrays: np.concatenate(arrays), *found.inputs))
        else:
            pictures = found.pictures
            examples = replace(examples, pictures=lambda: iter(pictures))
        # No DataLoader can batch a Dataset's PIL images, nor read a generator again.
        reusable = collated or (found.inputs and (is_indexed(source) or isinstance(source, Dataset)))
        if custom and custom.uses_loaders and reusable:
            examples = replace(examples, source=theirs)
        if unlabelled or all(leaf is None for leaf in tree_leaves(found.targets)):
            return examples
        if custom and collated:
            return replace(examples, targets=from_batches(found.targets, found.counts))
        targets = _one_each(found)
        if custom:
            return replace(examples, targets=from_examples(targets))
        return replace(examples, labels={"": list(map(_label, targets))})
    except InputError as error:
        raise InputError(f"{where}: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise InputError(f"{where} failed after {sum(found.counts)} examples: {cause}") from error


def _padded_together(source: Any, unpack: Callable[[Any], Any], apart: _Gathered) -> _Gathered:
    """Pads all the examples to one shape. Only the user's `collate_fn` knows what to pad with, and on which side."""
    advice = "Resize or pad them all to one shape, or give a DataLoader whose collate_fn pads them"
    if not isinstance(source, DataLoader) or source.batch_sampler is None:
        raise InputError(f"the examples change shape between batches. {advice}")
    widest = (sum(leaf[:1].nbytes for leaf in tree_leaves(batch)) for batch in apart.inputs)
    require_memory(max(widest, default=0) * sum(apart.counts), "Use fewer or shorter examples.")
    together = _Gathered()
    try:
        together.read([at_once(source, unpack)], None)
    except RuntimeError as error:
        raise InputError(f"the examples change shape between batches ({error}). {advice}") from None
    return together


def _one_each(found: _Gathered) -> list[Any]:
    for targets, count in zip(found.targets, found.counts, strict=True):
        if len(targets) != count:
            raise InputError(f"a batch of {len(targets)} targets has {count} inputs; the first axes must match")
    return [target for targets in found.targets for target in targets]


def _array(leaf: Any) -> np.ndarray:
    if not isinstance(leaf, torch.Tensor | np.ndarray):
        raise InputError(f"inputs must be PIL images or tensors, but they hold a {type(leaf).__name__}")
    array = _without_half(leaf).numpy(force=True) if isinstance(leaf, torch.Tensor) else leaf
    # Always a copy, since a loader may reuse its buffer for the next batch.
    return (array.transpose(0, 2, 3, 1) if array.ndim == 4 else array).copy()


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return _without_half(leaf).detach().cpu().clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _without_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _count(leaves: list[Any]) -> int:
    firsts = {leaf.shape[:1] for leaf in leaves}
    if len(firsts) != 1 or not leaves[0].ndim:
        shapes = ", ".join(str(tuple(leaf.shape)) for leaf in leaves)
        raise InputError(f"a batch has inputs of shape {shapes}; the first axis of each must count the examples")
    return len(leaves[0])


def _label(target: Any) -> Any:
    return target.squeeze().tolist() if isinstance(target, torch.Tensor | np.ndarray | np.generic) else target
