"""Exports the untouched model, and makes sure that the file computes what the model does."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from time import monotonic
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from automc.core import AutomcError, ExportSpec, InputError, ModelFile, first_line
from automc.data import spread_rows, take
from automc.engine.prepare._inputs import Inputs
from automc.models import adapter_of, predict
from automc.runtimes import (
    BATCH,
    CodeLine,
    ExportError,
    Fault,
    OnnxGraph,
    Session,
    declared_axes,
    find_failing_axis,
    find_fault,
    finite,
    lines_that_read_data,
    runtime_of,
    serialise,
    simplified,
    trace,
    tuned,
)

_FIRST_ROWS, _ROWS_AT_ONCE = 4, 16
# Where Python never reads the data, every example takes the path that was traced, so a part of them shows enough.
_SHARE_OF_TIME, _SHARE_OF_TIME_IF_BRANCHING, _LEAST_SECONDS = 0.005, 0.15, 1.0
_ENOUGH_EXAMPLES = 128
# Rounding can tip a model's own choice between near ties, such as that of a box or an expert.
_TOLERATED_SHARE = 0.05
_MOST_LINES = 2
_LARGE_FILE_BYTES = 100_000_000


@dataclass(frozen=True)
class Exported:
    """The untouched model's graph and file."""

    graph: OnnxGraph
    file: ModelFile
    spec: ExportSpec
    seconds: float
    """What one export takes, without the checks."""
    branches: list[CodeLine]
    """Where Python read the data, and the file holds only what followed from that."""
    warnings: tuple[str, ...] = ()


def export_faithfully(inputs: Inputs) -> Exported:
    """Exports the untouched model, and checks the file against it.

    The TorchScript exporter is used if it will do. A free axis at which the file fails is fixed at its size.
    """
    target, adapter = inputs.config.target, adapter_of(inputs.original.model)
    spec = ExportSpec(
        free_batch=adapter.free_batch,
        free_axes=inputs.data.free_axes,
        opset=target.opset,
        output_names=() if adapter.has_own_names else inputs.task.output_names,
        int8=runtime_of(target).int8_format,
    )
    faults: list[Fault] = []
    while True:
        outcome = _attempt(inputs, spec)
        # A free batch is not worth an exporter that takes several times as long in every trial.
        if isinstance(outcome, Fault) and outcome.axes != (BATCH,):
            newer = _attempt(inputs, replace(spec, dynamo=True))
            outcome = newer if isinstance(newer, Exported) or (newer.axes and not outcome.axes) else outcome
        if isinstance(outcome, Exported):
            return replace(outcome, warnings=_fixed_axes(inputs, spec, faults))
        faults.append(outcome)
        if (narrower := _with_axes_fixed(inputs, spec, outcome.axes)) is None:
            worst = next((fault for fault in faults if set(fault.axes) - {BATCH}), faults[-1])
            needs = " at every size of its data" if worst.axes else ""
            raise InputError(f"The model cannot be exported to ONNX{needs}: {worst.cause}")
        spec = narrower


def _attempt(inputs: Inputs, spec: ExportSpec) -> Exported | Fault:
    original, started = inputs.original, monotonic()
    example = original.timed(inputs.config.target.batch_size)
    try:
        traced, lines = trace(original.model, example, spec)
    except ExportError as error:
        return Fault(str(error))
    graph = simplified(traced, original.model)
    file, seconds = _stored(serialise(tuned(graph, spec.int8))), monotonic() - started
    branches = lines_that_read_data(original.model, example, lines)
    if (fault := _find_fault(inputs, file, spec)) is None:
        return Exported(graph, file, spec, seconds, branches)
    if _find_fault(inputs, ModelFile(traced.to_bytes()), spec) is None:
        raise AutomcError(f"automc's simplification broke the exported graph, which is a bug: {fault.cause}")
    if branches and not fault.axes:
        raise InputError(_branching(branches, fault.cause))
    own = [line for line in lines if not line.file.startswith(str(Path(torch.__file__).parent))] or lines
    return replace(fault, cause=f"{fault.cause}. Tracing made a constant at {_listed(own)}") if own else fault


def _stored(content: bytes) -> ModelFile:
    """A large file waits on disk, since a runtime copies one that it opens from memory twice more."""
    if len(content) < _LARGE_FILE_BYTES:
        return ModelFile(content)
    path = Path(tempfile.mkdtemp(prefix="automc-"), "model.onnx")
    file = ModelFile(path)
    weakref.finalize(file, shutil.rmtree, path.parent, ignore_errors=True)
    path.write_bytes(content)
    return file


def _find_fault(inputs: Inputs, file: ModelFile, spec: ExportSpec) -> Fault | None:
    """How the file differs from the model, or None if they agree at each size that it declares."""
    original, alike = inputs.original, inputs.task.are_alike
    try:
        runner = Session(file, torch.get_num_threads())
    except Exception as error:  # The runtime has many kinds of its own.
        return Fault(f"ONNX Runtime refuses the file ({first_line(error)[:300]})")
    example = original.timed(inputs.config.target.batch_size)
    if len(tree_leaves(example)[0]) == 1:
        example = take(example, torch.zeros(2, dtype=torch.long))
    # Unlike a sample's, these texts differ in length.
    batch = original.train.batch(torch.arange(3) % len(original.train))[0]
    fault = find_fault(runner, original.model, example, alike)
    return fault or find_failing_axis(runner, original.model, batch, spec, alike)


def check_on_validation(
    inputs: Inputs, branches: list[CodeLine], run_file: Callable[[Any], list[Tensor]], statistics: list[Tensor]
) -> tuple[str, ...]:
    """Raises InputError if the file is wrong, and returns warnings if it may be. `statistics` are the file's."""
    if known := inputs.data.original_statistics:
        checked, wrong = len(known[0]), _count_unlike(inputs, statistics, known)
    else:
        checked, wrong = _compare_outputs(inputs, run_file, bool(branches))
    differs = f"the file's outputs differ from the model's on {wrong} of {checked} validation examples"
    if wrong and branches:
        raise InputError(_branching(branches, differs))
    if wrong > _TOLERATED_SHARE * checked:
        raise InputError(f"The model cannot be exported to ONNX: {differs}")
    if wrong:
        return (f"Before any compression, {differs}. Rounding may have tipped a choice that the model makes.",)
    if branches:
        return (
            f"Python reads a tensor's values at {_listed(branches)}, and the file holds only one outcome of that. "
            f"It was right on {checked} validation examples, and may be wrong on others.",
        )
    return ()


def _compare_outputs(inputs: Inputs, run_file: Callable[[Any], list[Tensor]], branches: bool) -> tuple[int, int]:
    """The validation examples that there was time for, and those among them on which file and model differ."""
    model, split = inputs.original.model, inputs.original.validation
    share_of_time = _SHARE_OF_TIME_IF_BRANCHING if branches else _SHARE_OF_TIME
    end = monotonic() + max(share_of_time * inputs.config.search.time, _LEAST_SECONDS)
    order, checked, wrong = spread_rows(split, len(split) if branches else _ENOUGH_EXAMPLES), 0, 0
    while checked < len(order) and (not checked or monotonic() < end):
        rows = order[checked : checked + (_ROWS_AT_ONCE if checked else _FIRST_ROWS)]
        batch = split.batch(rows)[0]
        with torch.no_grad():
            wrong += _count_unlike(inputs, run_file(batch), predict(model, batch))
        checked += len(rows)
    return checked, wrong


def _count_unlike(inputs: Inputs, found: list[Tensor], wanted: list[Tensor]) -> int:
    found, wanted, alike = finite(found), finite(wanted), inputs.task.are_alike
    if alike(found, wanted):
        return 0
    return sum(not alike(take(found, row), take(wanted, row)) for row in torch.arange(len(wanted[0]))[:, None])


def _branching(lines: list[CodeLine], symptom: str) -> str:
    return (
        f"The model cannot be exported to ONNX: Python branches on the data at {_listed(lines)}, and a file holds "
        f"only one path, so {symptom}. Compute both paths, and choose between them with torch.where"
    )


def _with_axes_fixed(inputs: Inputs, spec: ExportSpec, axes: tuple[str, ...]) -> ExportSpec | None:
    """The export's spec with fewer free axes, or None if the data needs them.

    Where no `axes` are named, the inputs' own go first, and then the batch.
    """
    original = inputs.original
    example, batch = original.timed(1), original.validation.batch(torch.arange(1))[0]
    declared = list(declared_axes(original.model, example, spec).values())
    shapes = [(one.shape, other.shape) for one, other in zip(tree_leaves(example), tree_leaves(batch), strict=True)]
    own_labels = {
        label for labels in adapter_of(original.model).dynamic_axes(example).values() for label in labels.values()
    }
    fixable = {
        (at, axis)
        for at, axis in spec.free_axes
        if shapes[at][0][axis] == shapes[at][1][axis] and declared[at][axis] not in own_labels
    }
    blamed = {(at, axis) for at, axis in fixable if not axes or declared[at][axis] in axes}
    if blamed:
        return replace(spec, free_axes=tuple(each for each in spec.free_axes if each not in blamed))
    return replace(spec, free_batch=False) if spec.free_batch and axes in ((), (BATCH,)) else None


def _fixed_axes(inputs: Inputs, spec: ExportSpec, faults: list[Fault]) -> tuple[str, ...]:
    if not faults:
        return ()
    model, example = inputs.original.model, inputs.original.timed(inputs.config.target.batch_size)
    names, tensors = adapter_of(model).input_names(example), tree_leaves(example)
    fixed = [
        f"size {tensors[at].shape[axis]} on axis {axis} of {names[at]}"
        for at, axis in inputs.data.free_axes
        if (at, axis) not in spec.free_axes
    ]
    if adapter_of(model).free_batch and not spec.free_batch:
        fixed.append(f"batches of {len(tensors[0])}")
    return (f"The file takes only {' and '.join(fixed)}. With more left free, {faults[0].cause}.",)


def _listed(lines: list[CodeLine]) -> str:
    return " and ".join(f"{line.file}:{line.number}" for line in lines[:_MOST_LINES])
