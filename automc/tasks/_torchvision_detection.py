from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.config import Config
from automc.core import InputError
from automc.data import CROWD, BoxTargets, has_targets
from automc.models import TorchvisionDetectorAdapter, watching
from automc.tasks._detection import Detection, Detections, mismatch
from automc.tasks._task import relative_error


class TorchvisionDetection(Detection):
    """Detection by Faster R-CNN or SSD. A file gives the final boxes, and training the dense logits and offsets."""

    latency_note = "including decoding and NMS"
    learns_from_labels = True

    def configure(self, config: Config, model: nn.Module) -> None:
        if config.searched("data.image.size"):
            raise InputError("data.image.size cannot be searched for a detector that resizes its own input")
        self._classes = TorchvisionDetectorAdapter(model).class_count or 0
        self.target_format = BoxTargets(self._classes)

    def setup(self, model: nn.Module, inputs: Any) -> None:
        height, width = inputs.shape[2:]
        self._pixels = torch.tensor([width, height, width, height])

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if (label := int(targets[..., 4].max())) >= self._classes:
            raise InputError(f"The data has the label {label}, but the model has {self._classes}, with the background")

    def detections(self, outputs: list[Tensor]) -> Detections:
        boxes, scores, labels = outputs
        return boxes / self._pixels, scores, labels

    def training_step(
        self, model: nn.Module, inputs: Any, targets: Any, features: Collection[str]
    ) -> tuple[list[Tensor], Tensor | None]:
        if not has_targets(targets):
            return super().training_step(model, inputs, targets, features)
        pixels = self._pixels.to(targets.device)
        usable = (targets[..., 4] > 0) & (targets[..., 5] != CROWD) & (targets[..., 2:4] > targets[..., :2]).all(-1)
        listed = [
            {"boxes": rows[kept, :4] * pixels, "labels": rows[kept, 4].long()}
            for rows, kept in zip(targets, usable, strict=True)
        ]
        with watching(model, features) as seen:
            outputs, loss = TorchvisionDetectorAdapter(model).training_outputs_and_loss(inputs, listed)
        return outputs + list(seen.values()), loss

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        if not outputs[-1].is_floating_point():
            return mismatch(self.detections(outputs), self.detections(original))
        stages = [_dense(*outputs[at : at + 2], *original[at : at + 2]) for at in range(0, len(original), 2)]
        return relative_error(outputs, original) + torch.stack(stages).sum()

    def are_alike(self, found: list[Tensor], wanted: list[Tensor]) -> bool:
        """Rounding may change the order of boxes, and which of the faint ones are kept."""
        return bool(self.divergence(found, wanted) < 0.02)


def _dense(logits: Tensor, offsets: Tensor, true_logits: Tensor, true_offsets: Tensor) -> Tensor:
    """The divergence of one stage, per object that the original sees. Offsets matter only where there is one."""
    ours, theirs = (F.log_softmax(each.float(), -1) for each in (logits, true_logits))
    objects = 1 - theirs[..., 0].exp()
    shifted = (objects * (offsets.float() - true_offsets).square().mean(-1)).sum()
    return (F.kl_div(ours, theirs, reduction="sum", log_target=True) + shifted) / (objects.sum() + len(logits))
