"""`target.shapes`: the shapes at which files are timed."""

from dataclasses import replace
from typing import Any

from torch.utils._pytree import tree_leaves

from automc.config import Config
from automc.core import InputError
from automc.data import Data
from automc.engine.trial._workload import ModelAndData
from automc.models import input_names
from automc.tasks import Task


def with_timed_shapes(config: Config, original: ModelAndData, data: Data) -> ModelAndData:
    written, batch = config.target.shapes, original.inputs(1)
    if not written:
        return original
    names, tensors = input_names(batch), tree_leaves(batch)
    shapes = written if isinstance(written, dict) else dict.fromkeys(names, written)
    for name, shape in shapes.items():
        if name not in names:
            raise InputError(f"target.shapes: the model has no input {name!r}, only {', '.join(names)}")
        own = tensors[names.index(name)].shape
        free = {0, 1} if config.data.text else {0, *(axis for at, axis in data.free_axes if names[at] == name)}
        if len(shape) != len(own) or any(shape[axis] != own[axis] for axis in set(range(len(own))) - free):
            raise InputError(
                f"target.shapes: {name} is {list(shape)}, but the data gives it {list(own)}, and only an axis that "
                "varies in the data can be set. For images, set data.image.size"
            )
    if not config.data.text:
        return replace(original, timed_shapes={names.index(name): shape[1:] for name, shape in shapes.items()})
    lengths, longest = {shape[1] for shape in shapes.values()}, data.preprocessing["max_length"]
    if len(lengths) > 1 or max(lengths) > longest:
        raise InputError(f"target.shapes: a text's inputs have one length, of at most data.max_length ({longest})")
    length: dict[str, Any] = {"length": max(lengths)}
    return replace(original, train=replace(original.train, **length))


def describe_timing(config: Config, batch: Any, task: Task) -> str:
    shapes = (
        f"{name} {list(tensor.shape)}" for name, tensor in zip(input_names(batch), tree_leaves(batch), strict=True)
    )
    threads = config.target.threads
    return ", ".join(filter(None, [*shapes, f"on {threads} thread{'s' * (threads > 1)}", task.latency_note]))
