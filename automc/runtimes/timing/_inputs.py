"""Makes up a batch for ONNX files of which nothing else is known."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, ValueInfoProto, helper
from torch import Tensor
from torch.utils._pytree import tree_leaves

from automc.core import InputError, Manifest, from_json

Shapes = Mapping[str, Sequence[int]]

_IMAGE_SIDE, _SEQUENCE_LENGTH = 224, 128


@dataclass(frozen=True)
class BenchmarkInput:
    """A file, and the batch that it is timed on."""

    path: Path
    batch: dict[str, Tensor]
    assumed: tuple[str, ...]
    """The inputs with a free axis, other than the batch, whose length nothing gave."""
    size_bytes: int
    """With any external data."""


def benchmark_inputs(paths: Sequence[Path], shapes: Shapes, batch_size: int | None) -> list[BenchmarkInput]:
    """A free axis is as long as `shapes` says, or else the file's manifest, or else that of another of the files."""
    models = [_read(path) for path in paths]
    inputs = [_inputs(model) for model in models]
    names = [[slot.name for slot in slots] for slots in inputs]
    if unknown := set(shapes).difference(*names):
        raise InputError(f"--shape names {min(unknown)}, but the inputs are {', '.join(sorted(set().union(*names)))}")
    recorded = [_recorded(path, own) for path, own in zip(paths, names, strict=True)]
    found = []
    for path, model, slots, own in zip(paths, models, inputs, recorded, strict=True):
        # A run's baseline has no manifest, and must be timed on the same shapes as its best.
        hints = {name: shape for each in (*reversed(recorded), own) for name, shape in each.items()}
        hints |= _shared(shapes, slots)
        batch = {slot.name: _values(path, slot, _shape(path, slot, shapes, hints, batch_size)) for slot in slots}
        assumed = [slot.name for slot in slots if slot.name not in {**hints, **shapes} and 0 in _declared(slot)[1:]]
        found.append(BenchmarkInput(path, batch, tuple(assumed), _size(path, model)))
    return found


def _read(path: Path) -> ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except DecodeError:
        model = ModelProto()
    if not model.graph.output:
        raise InputError(f"{path} is not an ONNX file")
    return model


def _inputs(model: ModelProto) -> list[ValueInfoProto]:
    constants = {tensor.name for tensor in model.graph.initializer}
    return [slot for slot in model.graph.input if slot.name not in constants]


def _recorded(path: Path, names: list[str]) -> Shapes:
    file = path.with_name("manifest.json")
    try:
        inputs = from_json(Manifest, file.read_bytes(), file).inputs
    except (OSError, InputError):  # Other tools write files of this name too.
        return {}
    by_name = isinstance(inputs, Mapping) and inputs.keys() >= set(names)
    texts = [inputs[name] for name in names] if by_name else tree_leaves(inputs)
    matches = (re.fullmatch(r"\w+(\[\d+(, \d+)*\])", str(text)) for text in texts)
    return {name: json.loads(match[1]) for name, match in zip(names, matches, strict=False) if match}


def _declared(slot: ValueInfoProto) -> list[int]:
    """An input's declared shape, in which a free axis is 0."""
    return [max(axis.dim_value, 0) for axis in slot.type.tensor_type.shape.dim]


def _shared(shapes: Shapes, slots: list[ValueInfoProto]) -> Shapes:
    """Inputs that are declared alike, as ids and their mask are, need only one shape between them."""
    given = [slot for slot in slots if slot.name in shapes]
    return {
        slot.name: shapes[other.name]
        for slot in slots
        for other in given
        if slot.type.tensor_type.shape == other.type.tensor_type.shape
    }


def _shape(path: Path, slot: ValueInfoProto, shapes: Shapes, hints: Shapes, batch_size: int | None) -> list[int]:
    declared = _declared(slot)
    if slot.name in shapes:
        shape = list(shapes[slot.name])
    else:
        hint = hints.get(slot.name, ())
        if len(hint) != len(declared):
            hint = [1, *[_IMAGE_SIDE if len(declared) > 3 else _SEQUENCE_LENGTH] * len(declared)]
        shape = [fixed or free for fixed, free in zip(declared, hint, strict=False)]
        if batch_size and shape:
            shape[0] = batch_size
    fits = len(shape) == len(declared) and all(fixed in (0, size) for fixed, size in zip(declared, shape, strict=True))
    if not fits and slot.type.tensor_type.HasField("shape"):
        takes = ", ".join(str(fixed or "any") for fixed in declared)
        raise InputError(f"{path} takes {slot.name} as [{takes}], not {shape}")
    return shape


def _values(path: Path, slot: ValueInfoProto, shape: list[int]) -> Tensor:
    dtype = helper.tensor_dtype_to_np_dtype(slot.type.tensor_type.elem_type or TensorProto.STRING)
    if dtype.kind not in "fiub":
        raise InputError(f"{path} takes {slot.name}, which is not a tensor of plain numbers")
    if dtype.kind == "f":
        return torch.from_numpy(np.random.default_rng(0).standard_normal(shape).astype(dtype))
    # Zero is a valid index into any table, but a mask of zeros would hide everything.
    return torch.from_numpy(np.full(shape, "mask" in slot.name.lower(), dtype))


def _size(path: Path, model: ModelProto) -> int:
    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files = {path, *(path.parent / entry.value for entry in entries if entry.key == "location")}
    if missing := [file for file in files if not file.is_file()]:
        raise InputError(f"{path} keeps its weights in {min(missing)}, which is missing")
    return sum(file.stat().st_size for file in files)
