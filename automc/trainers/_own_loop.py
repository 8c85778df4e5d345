"""Trains with a user's own function of a model and a loader. automc sees it only between batches, as the loader."""

from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.core import AutomcError
from automc.trainers._state import Report, TrainState
from automc.trainers._workers import run_in_thread


class _Finished(BaseException):
    """Ends the user's loop. It passes through their own `except Exception`."""


def run_own_loop(
    function: Callable[[nn.Module, Any], object], model: nn.Module, loader: Any, state: TrainState
) -> Iterator[Report]:
    """Calls `function` again and again, until `state` says that training is over."""
    reports: SimpleQueue[Report] = SimpleQueue()
    watched = _WatchedLoader(loader, state, reports, next(model.parameters()).device)

    def repeat() -> Report:
        try:
            while True:
                before = watched.batches
                function(model.train(), watched)
                if watched.batches == before:
                    raise AutomcError("The task's `train` must take its batches from the loader that it is given")
        except _Finished as finished:
            return finished.args[0]

    return run_in_thread(repeat, reports)


class _WatchedLoader:
    """The user's loader, which counts each batch as a step of training."""

    def __init__(self, loader: Any, state: TrainState, reports: SimpleQueue[Report], device: torch.device) -> None:
        self._loader, self._state, self._reports, self._device = loader, state, reports, device
        self.batches = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            if self._device.type != "cpu":
                batch = tree_map_only(Tensor, lambda each: each.to(self._device), batch)
            yield batch
            self.batches += 1
            size = next((len(leaf) for leaf in tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim), 1)
            report = self._state.after_step(size, self._state.share_done(size), None)
            if report and report.progress == 1:
                raise _Finished(report)
            if report:
                self._reports.put(report)
