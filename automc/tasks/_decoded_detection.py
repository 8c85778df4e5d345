from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from automc.config import Config, ModelConfig, load_code
from automc.core import InputError
from automc.data import BoxTargets
from automc.models import adapter_of
from automc.tasks._coco import MOST_DETECTIONS
from automc.tasks._detection import Detection, Detections, box_errors, mismatch
from automc.tasks._task import call_on_any_device, relative_error

_LOWEST_SCORE, _MOST_CANDIDATES = 0.001, 3000
# Before NMS an object has about ten candidates.
_MATCHED_CANDIDATES = 300


class DecodedDetection(Detection):
    """Detection by a net whose raw outputs `decode` turns into a box, a score and a label for each cell."""

    latency_note = "without decoding and NMS"
    _class_count: int | None = None

    def __init__(self, metric: str, decode: Callable[..., Any] | None = None, nms_iou: float = 1.0) -> None:
        super().__init__(metric)
        self._decode, self._nms_iou = decode, nms_iou

    def configure(self, config: Config, model: nn.Module) -> None:
        settings, adapter = config.model or ModelConfig(), adapter_of(model)
        if settings.decode:
            self._decode = load_code(settings.decode, "model.decode")
        self._nms_iou = settings.nms_iou
        self._class_count = adapter.class_count
        self.target_format = BoxTargets(model_classes=adapter.class_names or ())

    def setup(self, model: nn.Module, inputs: Any) -> None:
        self._decode = self._decode or adapter_of(model).decoder(inputs)

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        wanted = (
            "boxes [batch, N, 4] as fractions of the input (x1, y1, x2, y2), scores [batch, N] and labels [batch, N]"
        )
        try:
            boxes, scores, labels = self._candidates(outputs)
            fits = boxes.shape == (len(outputs[0]), scores.shape[1], 4) and scores.shape == labels.shape
        except Exception as error:  # The user's code may raise anything.
            raise InputError(f"model.decode must turn the outputs into {wanted}: {error}") from error
        if not fits or boxes.median() > 2:
            raise InputError(f"model.decode must give {wanted}, not {tuple(boxes.shape)} up to {boxes.max():.3g}")
        if self._class_count and (label := int(targets[..., 4].max())) >= self._class_count:
            raise InputError(
                f"The data has the label {label}, but the model has only {self._class_count} classes. "
                "List the model's, in its order, in data.classes"
            )

    def detections(self, outputs: list[Tensor]) -> Detections:
        from torchvision.ops import batched_nms  # Slow to import.

        images = len(outputs[0])
        found = torch.zeros(images, MOST_DETECTIONS, 6)
        for at, (boxes, scores, labels) in enumerate(zip(*self._candidates(outputs), strict=True)):
            best = scores.topk(min(int((scores > _LOWEST_SCORE).sum()), _MOST_CANDIDATES)).indices
            kept = best[batched_nms(boxes[best], scores[best], labels[best], self._nms_iou)[:MOST_DETECTIONS]]
            found[at, : len(kept)] = torch.column_stack([boxes[kept], scores[kept], labels[kept]]).detach()
        return found[..., :4], found[..., 4], found[..., 5].long()

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """Most cells are empty, so those where the original sees something count again, as decoded.

        At another image size the cells do not correspond, so the best candidates are matched instead.
        """
        ours, theirs = self._candidates(outputs), self._candidates(original)
        if [each.shape for each in outputs] != [each.shape for each in original]:
            return mismatch(_best(*ours), _best(*theirs))
        (boxes, scores, labels), (true_boxes, true_scores, true_labels) = ours, theirs
        weights = true_scores.square()
        errors = (scores - true_scores).square() + weights * box_errors(boxes, true_boxes).tanh()
        errors = errors + (weights * (labels != true_labels)).detach()
        return relative_error(outputs, original) + errors.sum() / weights.sum().clamp_min(1e-3)

    def _candidates(self, outputs: list[Tensor]) -> Detections:
        outputs = [output.float() if output.is_floating_point() else output for output in outputs]
        if self._decode:
            outputs = call_on_any_device(self._decode, outputs[0].device, *outputs)
        boxes, scores, labels = outputs
        return boxes, scores, labels.long()


def _best(boxes: Tensor, scores: Tensor, labels: Tensor) -> Detections:
    scores, places = scores.topk(min(_MATCHED_CANDIDATES, scores.shape[1]))
    return boxes.take_along_dim(places[..., None], 1), scores, labels.gather(1, places)
