"""Trains with a user's own function of a model and a loader. automc sees it only between batches, as the loader."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.core import AutomcError
from automc.trainers._course import Report, TrainState
from automc.trainers._relay import relayed


class _Finished(BaseException):
    """Passes through the user's own `except Exception`."""


def train_their_way(
    function: Callable[[nn.Module, Any], object], model: nn.Module, loader: Any, course: TrainState
) -> Iterator[Report]:
    reports: SimpleQueue[Report] = SimpleQueue()
    watched = _Watched(loader, course, reports, next(model.parameters()).device)

    def repeat() -> Report:
        try:
            while True:
                before = watched.batches
                function(model.train(), watched)
                if watched.batches == before:
                    raise AutomcError("The task's `train` must take its batches from the loader that it is given")
        except _Finished as finished:
            return finished.args[0]

    return relayed(repeat, reports)


class _Watched:
    def __init__(self, loader: Any, course: TrainState, reports: SimpleQueue[Report], device: torch.device) -> None:
        self._loader, self._course, self._reports, self._device = loader, course, reports, device
        self.batches = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            yield (
                batch
                if self._device.type == "cpu"
                else tree_map_only(Tensor, lambda each: each.to(self._device), batch)
            )
            self.batches += 1
            size = next((len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim), 1)
            report = self._course.after_step(size, self._course.reached(size), None)
            if report and report.progress == 1:
                raise _Finished(report)
            if report:
                self._reports.put(report)
