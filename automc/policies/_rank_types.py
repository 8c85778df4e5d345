from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

Loss = Callable[[list[Tensor]], Tensor]
"""The task's loss against the true targets of the whole sample, for outputs shaped like the model's."""


@dataclass(frozen=True)
class Ranking:
    """A group's channels, from the first to go to the last. One order serves every width."""

    order: tuple[int, ...]
    losses: tuple[float, ...]
    """The method's own measure of what is lost, once each channel and those before it are gone."""
