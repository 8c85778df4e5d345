"""`target.shapes`: the shapes at which files are exported and timed."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from automc.config import Config
from automc.core import InputError, first_line
from automc.data import Data, Split, TokenSplit
from automc.engine.trial._workload import ModelAndData
from automc.models import adapter_of, predict
from automc.tasks import Task

_TIMED_LENGTHS = 3


def with_timed_shapes(config: Config, task: Task, original: ModelAndData, data: Data) -> tuple[ModelAndData, Data]:
    """An image's height and width may differ from the data's. They are then free axes, as the data scores the file."""
    written, batch = config.target.shapes, original.inputs(1)
    if not written:
        return replace(original, timed_lengths=_typical_lengths(original.validation)), data
    names, tensors = adapter_of(original.model).input_names(batch), tree_leaves(batch)
    shapes = written if isinstance(written, dict) else dict.fromkeys(names, written)
    free_axes = set(data.free_axes)
    for name, shape in shapes.items():
        if name not in names:
            raise InputError(f"target.shapes: the model has no input {name!r}, only {', '.join(names)}")
        place = names.index(name)
        own = list(tensors[place].shape)
        if len(shape) == len(own) == 4 and list(shape[2:]) != own[2:] and not _varies(data, place, own, shape):
            _check_image_size_can_change(config, task)
            free_axes |= {(place, 2), (place, 3)}
        free = {0, 1} if config.data.text else {0, *(axis for at, axis in free_axes if at == place)}
        if len(shape) != len(own) or any(shape[axis] != own[axis] for axis in set(range(len(own))) - free):
            raise InputError(
                f"target.shapes: {name} is {list(shape)}, but the data gives it {own}, and only an axis that "
                "varies in the data, or an image's height and width, can be set"
            )
    if not config.data.text:
        original = replace(original, timed_shapes={names.index(name): shape[1:] for name, shape in shapes.items()})
        _check_model_takes(original)
        return original, replace(data, free_axes=tuple(sorted(free_axes)))
    lengths, longest = {shape[1] for shape in shapes.values()}, data.preprocessing["max_length"]
    if len(lengths) > 1 or max(lengths) > longest:
        raise InputError(f"target.shapes: a text's inputs have one length, of at most data.max_length ({longest})")
    length: dict[str, Any] = {"length": max(lengths)}
    return replace(original, train=replace(original.train, **length)), data


def _typical_lengths(split: Split) -> tuple[int, ...]:
    """The mean length of the shortest third of the texts, of the middle third and of the longest."""
    if not isinstance(split, TokenSplit):
        return ()
    lengths = np.sort(split.arrays["attention_mask"].sum(1))
    return tuple(round(part.mean()) for part in np.array_split(lengths, min(_TIMED_LENGTHS, len(lengths))))


def _varies(data: Data, place: int, own: list[int], shape: tuple[int, ...]) -> bool:
    """Whether the image axes that `shape` changes are free already."""
    return all(shape[axis] == own[axis] or (place, axis) in data.free_axes for axis in (2, 3))


def _check_image_size_can_change(config: Config, task: Task) -> None:
    if task.predicts_boxes:
        raise InputError("target.shapes: a detector is scored at the size that it ships at. Set data.image.size")
    if config.searched("data.image.size"):
        raise InputError("target.shapes: sets the image size that ships, so data.image.size cannot be searched")


def _check_model_takes(original: ModelAndData) -> None:
    try:
        with torch.no_grad():
            predict(original.model, original.timed(1))
    except Exception as error:  # The user's forward may raise anything.
        raise InputError(f"target.shapes: the model cannot take that shape: {first_line(error)}") from error


def describe_timing(config: Config, original: ModelAndData, task: Task) -> str:
    batch = original.timed(config.target.batch_size)
    names = adapter_of(original.model).input_names(batch)
    shapes = [f"{name} {list(tensor.shape)}" for name, tensor in zip(names, tree_leaves(batch), strict=True)]
    if len(set(lengths := original.timed_lengths)) > 1:
        counts = f"{', '.join(map(str, lengths[:-1]))} and {lengths[-1]}"
        shapes = [f"the mean over texts of {counts} tokens", f"in batches of {config.target.batch_size}"]
    threads = config.target.threads
    on_threads = "on 1 thread" if threads == 1 else f"on {threads} threads"
    return ", ".join(filter(None, [*shapes, on_threads, task.latency_note]))
