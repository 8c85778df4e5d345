"""The loss against a teacher: on outputs (Hinton et al., 2015) and on feature maps (Romero et al., FitNets, 2015).

FitNets learns a map between the two models' features. None is needed here: the student's channels are the teacher's.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.tasks import Task

_LABEL_WEIGHT = 0.1
# Feature maps hold thousands of numbers where logits hold a few, and repair a cut in far fewer examples.
_FEATURE_WEIGHT = 300.0


@dataclass(frozen=True)
class Distillation:
    """The settings of the distillation loss."""

    temperature: float
    features: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    """The modules whose outputs the teacher also gives, each with the channels that the student kept, if not all."""

    def loss(self, task: Task, student: list[Tensor], teacher: list[Tensor], label_loss: Tensor | None) -> Tensor:
        """Both lists hold a model's outputs, and then its feature maps."""
        count = len(teacher) - len(self.features)
        # In training a model may have more outputs, as from an auxiliary head.
        maps = student[len(student) - len(self.features) :]
        loss = task.divergence(student[:count], teacher[:count], self.temperature)
        if label_loss is not None:
            loss = loss + _LABEL_WEIGHT * label_loss
        for ours, theirs, kept in zip(maps, teacher[count:], self.features.values(), strict=False):
            theirs = theirs if kept is None else theirs[:, list(kept)]
            # A searched width or image size leaves nothing to compare.
            if ours.shape == theirs.shape:
                theirs = torch.empty_like(ours, dtype=torch.float32).copy_(theirs)  # In the same layout.
                loss = loss + _FEATURE_WEIGHT * F.mse_loss(ours.float(), theirs) / theirs.var().clamp_min(1e-12)
        return loss
