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
    temperature: float
    features: Mapping[str, tuple[int, ...] | None] = field(default_factory=dict)
    """The modules whose outputs the teacher also gives, each with the channels that the student kept, if not all."""

    def loss(self, task: Task, answers: list[Tensor], taught: list[Tensor], against_targets: Tensor | None) -> Tensor:
        """Both lists hold a model's outputs, and then its feature maps."""
        count = len(taught) - len(self.features)
        # In training a model may have more outputs, as from an auxiliary head.
        maps = answers[len(answers) - len(self.features) :]
        loss = task.divergence(answers[:count], taught[:count], self.temperature)
        if against_targets is not None:
            loss = loss + _LABEL_WEIGHT * against_targets
        for ours, theirs, kept in zip(maps, taught[count:], self.features.values(), strict=False):
            theirs = theirs if kept is None else theirs[:, list(kept)]
            # A searched width or image size leaves nothing to compare.
            if ours.shape == theirs.shape:
                theirs = torch.empty_like(ours, dtype=torch.float32).copy_(theirs)  # In the same layout.
                loss = loss + _FEATURE_WEIGHT * F.mse_loss(ours.float(), theirs) / theirs.var().clamp_min(1e-12)
        return loss
