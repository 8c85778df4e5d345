"""The loss against a teacher: on outputs (Hinton et al., 2015) and on features (Romero et al., FitNets, 2015).

FitNets learns a map between the two models' features. None is needed here: the student's channels are the teacher's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.tasks import Task

# Feature maps hold thousands of numbers where logits hold a few, and repair a cut in far fewer examples.
_MAP_WEIGHT = 300.0
_HIDDEN_STATE_WEIGHT = 30.0
# A student on a smaller image cannot match its teacher's features closely, and should not spend itself on trying:
# at 10, EfficientNet-Lite0 ended further from its teacher than with no such loss.
_POOLED_WEIGHT = 1.0


@dataclass(frozen=True)
class Distillation:
    """The settings of the distillation loss."""

    temperature: float
    features: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    """The modules whose outputs the teacher also gives, each with the channels that the student kept, if not all."""
    channel_axis: int = 1
    """Of the features: 1 for feature maps, and -1 for a transformer's hidden states."""
    feature_weight: float = 1.0
    """Multiplies the features' usual weights."""
    label_weight: float = 0.1
    _indices: dict[tuple[str, torch.device], Tensor] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def loss(
        self,
        task: Task,
        student: list[Tensor],
        teacher: list[Tensor],
        label_loss: Tensor | None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """The distillation loss.

        Both lists hold a model's outputs, and then its features. `mask` is 0 where a text is padded.
        """
        count = len(teacher) - len(self.features)
        # In training a model may have more outputs, as from an auxiliary head.
        features = student[len(student) - len(self.features) :]
        loss = task.divergence(student[:count], teacher[:count], self.temperature)
        if label_loss is not None:
            loss = loss + self.label_weight * label_loss
        axis = self.channel_axis
        for ours, theirs, (name, kept) in zip(features, teacher[count:], self.features.items(), strict=False):
            if kept is not None:
                # Made once, since a CUDA graph cannot copy from the CPU.
                if (key := (name, theirs.device)) not in self._indices:
                    self._indices[key] = torch.tensor(kept, device=theirs.device)
                theirs = theirs.index_select(axis, self._indices[key])
            if ours.shape[axis] != theirs.shape[axis]:
                continue  # A searched model argument leaves nothing to compare.
            if axis == 1:
                loss = loss + self.feature_weight * _map_loss(ours.float(), theirs)
            else:
                loss = loss + self.feature_weight * _hidden_state_loss(ours.float(), theirs.float(), mask)
        return loss


def _map_loss(ours: Tensor, theirs: Tensor) -> Tensor:
    if ours.shape != theirs.shape:
        positions = tuple(range(2, ours.ndim))
        return _POOLED_WEIGHT * _relative_error(ours.mean(positions), theirs.mean(positions, dtype=torch.float32))
    return _MAP_WEIGHT * _relative_error(ours, torch.empty_like(ours).copy_(theirs))  # In the same layout.


def _hidden_state_loss(ours: Tensor, theirs: Tensor, mask: Tensor | None) -> Tensor:
    """The distillation loss on a transformer's hidden states.

    Each token is normalised, as the next layer would do, since a few have far larger states than the rest.
    """
    if mask is not None and mask.shape == ours.shape[:2] == theirs.shape[:2]:
        ours, theirs = ours[mask.bool()], theirs[mask.bool()]
    ours, theirs = (F.layer_norm(states, states.shape[-1:]) for states in (ours, theirs))
    if ours.shape == theirs.shape:
        return _HIDDEN_STATE_WEIGHT * F.mse_loss(ours, theirs)
    loss = _relative_error(ours.flatten(1, -2).mean(1), theirs.flatten(1, -2).mean(1))
    if ours.ndim == 3:  # The first is the class token, if there is one.
        loss = loss + _relative_error(ours[:, 0], theirs[:, 0])
    return _POOLED_WEIGHT * loss


def _relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    return F.mse_loss(ours, theirs) / theirs.var().clamp_min(1e-12)
