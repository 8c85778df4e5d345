"""The order in which a group's channels are pruned, and the simplest way to choose it: by magnitude."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from automc.core import Group, PruningPlan, Structure

Loss = Callable[[list[Tensor]], Tensor]
"""The task's loss against the true targets of the whole sample, for outputs shaped like the model's."""


@dataclass(frozen=True)
class Ranking:
    """A group's channels, from the first to go to the last. One order serves every width."""

    order: tuple[int, ...]
    losses: tuple[float, ...]
    """The method's own measure of what is lost, once each channel and those before it are gone."""
    predicts_divergence: bool = False
    """Whether `losses` are sensitivities as they stand, so that no probe has to scale them."""

    def after(self, plan: PruningPlan, group: Group) -> "Ranking":
        """The ranking of the channels that a plan leaves of the group, under their new numbers."""
        kept = plan.kept.get(f"{group.name}.weight", {}).get(0)
        if kept is None:
            return self
        channels = np.flatnonzero(np.isin(group.producers[group.name][:, 0], kept))
        numbers = {channel: number for number, channel in enumerate(channels.tolist())}
        order = tuple(numbers[channel] for channel in self.order if channel in numbers)
        return replace(self, order=order, losses=self.losses[-len(order) :])


def by_magnitude(
    model: nn.Module, structure: Structure, inputs: Any, loss: Loss, out_of_time: Callable[[], bool] = lambda: False
) -> dict[str, Ranking]:
    """Li et al. (Pruning Filters, 2017), with squared weights summed over every layer that touches the channel."""
    return {name: magnitude(model, structure, group) for name, group in structure.groups.items()}


def magnitude(model: nn.Module, structure: Structure, group: Group) -> Ranking:
    energy = torch.zeros(group.width)
    for (name, axis), rows in group.tensors.items():
        if name.removesuffix(".weight") in structure.layers:
            shares = model.get_parameter(name).detach().square().movedim(axis, 0).flatten(1).sum(1)
            energy += (shares / shares.sum().clamp_min(1e-20))[rows].sum(1)
    losses, order = energy.sort()
    return Ranking(tuple(order.tolist()), tuple(losses.cumsum(0).tolist()))
