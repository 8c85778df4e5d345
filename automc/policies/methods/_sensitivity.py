"""Measures how far a choice, made alone, moves the model's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from automc.core import LEAST_DIVERGENCE, Point
from automc.models import forward
from automc.policies import Pruner, Ranking
from automc.search_spaces import CompressionSpace
from automc.surrogates import priors
from automc.tasks import Task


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

    def of_point(self, point: Point) -> float:
        """The divergence with some widths or formats, once the layers next to them are refitted."""
        pruned = self._pruner.apply(self.space.policy(point), self.rankings, local=True)
        return self.of_outputs(pruned.outputs if self.unseen is None else forward(pruned.model, self.unseen))

    def of_outputs(self, outputs: list[Tensor]) -> float:
        """The divergence of a changed model's outputs for `inputs`, or for the first of them."""
        original = [output[: len(outputs[0])] for output in self._original]
        temperature = priors.SENSITIVITY_TEMPERATURE
        divergence = self.task.divergence(outputs, original, temperature).nan_to_num(100.0)
        return max(float(divergence) / temperature, LEAST_DIVERGENCE)
