from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.data import CROWD, has_targets
from automc.models import UltralyticsAdapter, watching
from automc.tasks._decoded_detection import DecodedDetection


class YoloDetection(DecodedDetection):
    """Detection by one of ultralytics' models. A file gives decoded boxes, and training the head's logits."""

    learns_from_labels = True

    def setup(self, model: nn.Module, inputs: Any) -> None:
        super().setup(model, inputs)
        self._grid = UltralyticsAdapter(model).grid(inputs)

    def training_step(
        self, model: nn.Module, inputs: Any, targets: Any, features: Collection[str]
    ) -> tuple[list[Tensor], Tensor | None]:
        if not has_targets(targets):
            return super().training_step(model, inputs, targets, features)
        usable = (targets[..., 4] >= 0) & (targets[..., 5] != CROWD) & (targets[..., 2:4] > targets[..., :2]).all(-1)
        low, high, classes = targets[usable][:, :5].split([2, 2, 1], 1)
        boxes = torch.cat([(low + high) / 2, high - low], 1)
        labels = {"batch_idx": usable.nonzero()[:, 0], "cls": classes, "bboxes": boxes}
        with watching(model, features) as seen:
            outputs, loss = UltralyticsAdapter(model).training_outputs_and_loss(inputs, labels)
        return outputs + list(seen.values()), loss

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """The KL divergence of the logits, per object that the original sees.

        That of the boxes is the localization distillation of Zheng et al. (2022), weighted by the original's score.
        """
        if len(original) == 1:
            return super().divergence(outputs, original, temperature)
        if outputs[0].shape != original[0].shape:
            return super().divergence([self._grid.predictions(*outputs)], [self._grid.predictions(*original)])
        (sides, logits), (true_sides, true_logits) = ([each.float() for each in pair] for pair in (outputs, original))
        scores = true_logits.sigmoid()
        classes = F.binary_cross_entropy_with_logits(logits, scores, reduction="none")
        classes = classes - F.binary_cross_entropy_with_logits(true_logits, scores, reduction="none")
        if sides.shape[1] == 4:  # YOLO26 gives each side's distance, and no distribution.
            boxes = (sides - true_sides).square()
        else:
            ours, theirs = (each.unflatten(1, (4, -1)).log_softmax(2) for each in (sides, true_sides))
            boxes = F.kl_div(ours, theirs, reduction="none", log_target=True).sum(2)
        weights = scores.amax(1)
        return (classes.sum() + (weights * boxes.sum(1)).sum()) / (weights.sum() + len(logits))
