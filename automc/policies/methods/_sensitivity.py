"""Measures how far a choice, made alone, moves the model's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.core import LEAST_DIVERGENCE, Point
from automc.models import forward
from automc.policies import Pruner, Ranking
from automc.search_spaces import CompressionSpace
from automc.surrogates import priors
from automc.tasks import Task

# Rounding noise is alike in every example, so few will do.
_EXAMPLES_FOR_INT8 = 8


@dataclass(frozen=True)
class Sensitivities:
    """Each option's divergence, when it is the only change."""

    divergences: dict[str, dict[int, float]]
    """By choice and option."""
    complete: bool
    """False if time ran out, and some were inferred from the others."""


@dataclass
class SensitivityMeter:
    """The original model, its examples, and the means to compare a changed model with it."""

    space: CompressionSpace
    model: nn.Module
    task: Task
    rankings: Mapping[str, Ranking]
    sample: Any
    """What refits are made on."""
    unseen: Any = None
    """Another batch to measure on, where a refit could learn the sample by heart."""

    @property
    def inputs(self) -> Any:
        """What divergences are measured on."""
        return self.sample if self.unseen is None else self.unseen

    @cached_property
    def _pruner(self) -> Pruner:
        return Pruner(self.model, self.space.structure, self.sample, self.space.scheme)

    @cached_property
    def _original(self) -> list[Tensor]:
        return forward(self.model, self.inputs)

    @cached_property
    def _few(self) -> Any:
        return tree_map(lambda tensor: tensor[:_EXAMPLES_FOR_INT8], self.inputs)

    def of_point(self, point: Point) -> float:
        """The divergence with some widths or formats, once the layers next to them are refitted."""
        return self.of_outputs(self._pruner.probe(self.space.policy(point), self.rankings, self.inputs))

    def of_int8(self, layer: str) -> float:
        """The divergence with one layer in int8."""
        return self.of_outputs(self._pruner.probe_int8(layer, self._few))

    def of_outputs(self, outputs: list[Tensor]) -> float:
        """The divergence of a changed model's outputs for `inputs`, or for the first of them."""
        original = [output[: len(outputs[0])] for output in self._original]
        return max(float(softened_divergence(self.task, outputs, original).nan_to_num(100.0)), LEAST_DIVERGENCE)


def softened_divergence(task: Task, outputs: list[Tensor], original: list[Tensor]) -> Tensor:
    """The divergence that sensitivities are measured in."""
    return task.divergence(outputs, original, priors.SENSITIVITY_TEMPERATURE) / priors.SENSITIVITY_TEMPERATURE
