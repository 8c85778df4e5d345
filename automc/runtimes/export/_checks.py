"""Finds where a file may part from its model: on a free axis that does not hold, or where Python reads the data."""

import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from automc.core import AutomcError, ExportSpec, first_line
from automc.models import adapter_of, predict
from automc.runtimes.backends._runner import Runner
from automc.runtimes.export._export import BATCH, CodeLine, declared_axes

Alike = Callable[[list[Tensor], list[Tensor]], bool]
"""Whether a file's outputs are those of its model."""

_BATCH_SIZES = (1, 2, 5)
_READING_VALUES = {"__bool__", "__float__", "__index__", "__int__", "item", "tolist", "numpy", "equal", "allclose"}


@dataclass(frozen=True)
class Fault:
    """A way in which a file fails to be its model."""

    cause: str
    axes: tuple[str, ...] = ()
    """The names of the free axes that are to blame, if any are."""


def find_fault(runner: Runner, model: nn.Module, batch: Any, alike: Alike) -> Fault | None:
    """Compares a file with its model, on one batch that the model takes."""
    with torch.no_grad():
        return _compare(runner, batch, predict(model, batch), alike)


def find_failing_axis(runner: Runner, model: nn.Module, batch: Any, spec: ExportSpec, alike: Alike) -> Fault | None:
    """Compares a file with its model at several sizes of each free axis, where the model itself takes them."""
    for axes, size, resized in _other_sizes(model, batch, spec):
        try:
            with torch.no_grad():
                wanted = predict(model, resized)
        except Exception:  # The user's forward may raise anything.
            continue
        # A bare `squeeze()` takes the batch axis from a batch of one.
        is_squeezed = axes == (BATCH,) and any(output.shape[:1] != (size,) for output in wanted)
        if not is_squeezed and (fault := _compare(runner, resized, wanted, alike)):
            return Fault(f"with {' and '.join(axes)} at size {size}, {fault.cause}", axes)
    return None


def check_free_axes(runner: Runner, model: nn.Module, batch: Any, spec: ExportSpec) -> None:
    """Checks a compressed file's output shapes at other sizes of its free axes.

    Its values are not its model's, so they are not compared. Scoring it will try other sizes of the batch.
    """

    def have_one_shape(found: list[Tensor], wanted: list[Tensor]) -> bool:
        return [each.shape for each in found] == [each.shape for each in wanted]

    if fault := find_failing_axis(runner, model, batch, replace(spec, free_batch=False), have_one_shape):
        raise AutomcError(f"The compressed file does not take every size that it declares: {fault.cause}")


def _compare(runner: Runner, batch: Any, wanted: list[Tensor], alike: Alike) -> Fault | None:
    try:
        found = runner.predict(batch)
    except Exception as error:  # The runtime has many kinds of its own.
        return Fault(f"the file fails ({first_line(error)[:300]})")
    if alike(finite(found), finite(wanted)):
        return None
    return Fault("the file's outputs differ from the model's")


def finite(outputs: list[Tensor]) -> list[Tensor]:
    """The outputs, with zeros for NaN and infinity, which a model may give for padding."""
    return [output.nan_to_num(0, 0, 0) if output.is_floating_point() else output for output in outputs]


def _other_sizes(model: nn.Module, batch: Any, spec: ExportSpec) -> Iterator[tuple[tuple[str, ...], int, Any]]:
    """The batch, cut or tiled: along each free axis alone, and along those of one size together, as ids and a mask."""
    tensors, nesting = tree_flatten(batch)
    declared, places = declared_axes(model, batch, spec), defaultdict(list)
    for at, name in enumerate(adapter_of(model).input_names(batch)):
        for axis, label in declared[name].items():
            places[label].append((at, axis))
    lengths = {label: tensors[at].shape[axis] for label, ((at, axis), *_) in places.items()}
    together = [tuple(each for each in lengths if each != BATCH and lengths[each] == size) for size in lengths.values()]
    for axes in filter(None, dict.fromkeys([*((label,) for label in lengths), *together])):
        length = lengths[axes[0]]
        for size in _BATCH_SIZES if axes == (BATCH,) else (max(length // 2, 2), length + 3, 2 * length):
            resized = list(tensors)
            for at, axis in (place for label in axes for place in places[label]):
                resized[at] = resized[at].index_select(axis, torch.arange(size) % length)
            yield axes, size, tree_unflatten(resized, nesting)


def lines_that_read_data(model: nn.Module, batch: Any, traced: Collection[CodeLine]) -> list[CodeLine]:
    """The lines where tracing made a constant of a tensor that held values, and not just sizes."""
    if not traced or not adapter_of(model).may_branch:
        return []
    with torch.no_grad(), _ValueReads() as reads:
        predict(model, batch)
    return [line for line in traced if line in reads.lines]


class _ValueReads(TorchFunctionMode):
    """Notes each line at which Python reads a tensor's values. Outside of a trace, sizes are no tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: set[CodeLine] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in _READING_VALUES:
            caller = sys._getframe(1)
            self.lines.add(CodeLine(caller.f_code.co_filename, caller.f_lineno))
        return func(*args, **kwargs or {})
