"""Ranks any of a model's groups, on one sample."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from automc.core import Structure
from automc.models import forward
from automc.policies.importance._ranking import Loss, Ranking
from automc.tasks import Task


@dataclass
class Ranker:
    """A ranking method with all that it needs, as one value. No group's ranking depends on another's."""

    method: Callable[..., dict[str, Ranking]]
    model: nn.Module
    structure: Structure
    task: Task
    inputs: Any
    targets: Any
    """None takes the divergence from the model's own outputs as the loss."""

    def __call__(self, groups: Collection[str], out_of_time: Callable[[], bool]) -> dict[str, Ranking]:
        structure = replace(self.structure, groups={name: self.structure.groups[name] for name in groups})
        return self.method(self.model, structure, self.inputs, self._loss, out_of_time)

    @cached_property
    def _loss(self) -> Loss:
        if self.targets is not None:
            return lambda found: self.task.loss(found, self.targets)
        with torch.no_grad():
            original = forward(self.model, self.inputs)
        return lambda found: self.task.divergence(found, original)
