"""The seam for compression methods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import nn

from automc.config import Config, SpaceConfig
from automc.core import SPACE_VERSION, Cost, Scheme, Structure
from automc.models import forward
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.search_spaces import CompressionChoice, Prices
from automc.tasks import Task
from automc.trainers import Hook

AnyChoice = TypeVar("AnyChoice", bound=CompressionChoice)

Measured = Mapping[tuple[str, int], float]
"""Divergences, by a choice's name and an option."""

UNMEASURED = 1.0
"""The divergence that is assumed where there was no time to measure anything like it: enough to be avoided."""


@dataclass(frozen=True)
class MethodContext:
    """What a method decides its choices from."""

    config: Config
    space: SpaceConfig
    """The config's, narrowed to what the runtime can hold."""
    scheme: Scheme
    costs: Collection[Cost]
    """Those that the goal depends on."""
    structure: Structure
    excluded: set[str]
    """The layers that must stay whole and float."""
    model: nn.Module
    example: Any
    """A batch of two training examples."""
    left_out: dict[str, str] = field(default_factory=dict)
    """A method adds here why it does not offer a kind of choice."""
    sample: Callable[[int], Any] | None = None
    """Gives a batch of so many training examples."""
    free_axes: bool = False
    """Whether the file takes inputs of more than one size."""
    task: Task | None = None
    other_weights: Collection[str] = ()
    """The modules that can be int8 and are no layers."""
    space_version: int = SPACE_VERSION
    """Lower for a run that an earlier release began."""


class Probe(NamedTuple):
    """A sensitivity to measure. Earlier stages come first, in case time runs out."""

    stage: int
    choice: Any
    option: int


class CompressionMethod(ABC, Generic[AnyChoice]):
    """A way to compress a model: what it offers, how sensitive the model is to that, and how it is applied.

    Choices of a layer's width and format go into `Policy.layers`, which one refit applies together. Any other choice
    goes into `Policy.settings`, and its method applies it, before that refit.
    """

    settings: tuple[str, ...] = ()
    """The keys of `Policy.settings` that this method applies."""

    @abstractmethod
    def choices(self, context: MethodContext) -> list[AnyChoice]:
        """What the search may choose. Each states its effect on the costs."""

    def apply(self, model: nn.Module, settings: Mapping[str, int], sample: Any) -> None:
        """Edits `model` in place, keeping its layers' names and widths. It may have had other settings before.

        `sample` is a batch of training inputs, or None when saved weights are about to be loaded.
        """
        raise NotImplementedError

    def caveat(self, settings: Mapping[str, int]) -> str | None:
        """What a user must know before shipping a model with these settings, beyond its score."""
        return None

    def probes(self, choices: Sequence[AnyChoice]) -> list[Probe]:
        """The options whose sensitivity is measured. By default, all."""
        return [Probe(0, each, option) for each in choices for option in each.options if option != each.uncompressed]

    def measure(self, choice: AnyChoice, option: int, meter: SensitivityMeter) -> float:
        """The divergence that one option causes."""
        point = {choice.name: option}
        if not self.settings:
            return meter.of_point(point)
        model = deepcopy(meter.model)
        self.apply(model, meter.space.policy(point).settings, meter.sample)
        return meter.of_outputs(forward(model, meter.inputs))

    def sensitivities(self, choices: Sequence[AnyChoice], measured: Measured, meter: SensitivityMeter) -> Prices:
        """Every option's sensitivity, from the probes that there was time for. By default they are interpolated."""
        found = {}
        for choice in choices:
            known = {
                option: measured[choice.name, option] for option in choice.options if (choice.name, option) in measured
            }
            known = {choice.options[0]: UNMEASURED} | known | {choice.uncompressed: 0.0}
            options = sorted(known)
            interpolated = np.interp(choice.options, options, [known[option] for option in options])
            found[choice.name] = dict(zip(choice.options, interpolated.tolist(), strict=True))
        return found

    def training_hooks(self, model: nn.Module) -> tuple[Hook, ...]:
        """What the method does between the steps of a fine-tune."""
        return ()
