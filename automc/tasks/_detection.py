"""The object detection task."""

from abc import abstractmethod

import torch
from torch import Tensor

from automc.core import AGREEMENT
from automc.data import BoxTargets
from automc.tasks._coco import mean_average_precision
from automc.tasks._task import Task

Detections = tuple[Tensor, Tensor, Tensor]
"""Boxes as fractions of the input, scores and labels, with a row for each image. A score of 0 is no box."""

_CONFIDENT = 0.5
_NEAR_CHANCE = 1.0


class Detection(Task):
    """Object detection. Targets are each image's boxes: x1, y1, x2, y2, the label (-1 for no box) and a flag."""

    target_format = BoxTargets()
    has_loss = False
    predicts_boxes = True

    @abstractmethod
    def detections(self, outputs: list[Tensor]) -> Detections:
        """The detections, after non-maximum suppression."""

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        """The boxes with a score above 0.5, or above half of the highest score if that is lower."""
        boxes, scores, labels = self.detections([output.detach() for output in outputs])
        sure = scores > min(_CONFIDENT, float(scores.max()) / 2)
        return torch.cat([boxes, labels.where(sure, -1)[..., None], torch.zeros_like(scores)[..., None]], 2)

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        return mean_average_precision(*self.detections(outputs), targets, self.metric in ("map50", AGREEMENT))

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        return mean_average_precision(*self.detections(outputs), targets, only_at_50=True) < _NEAR_CHANCE

    def standard_error(self, outputs: list[Tensor], targets: Tensor) -> float:
        return self._jackknife_error(outputs, targets, torch.arange(len(targets)))


def box_errors(ours: Tensor, theirs: Tensor) -> Tensor:
    """The squared shifts of the edges, in units of the box's own sides. At 1 the two have little in common."""
    sides = (theirs[..., 2:] - theirs[..., :2]).clamp_min(0.01)
    return ((ours - theirs) / torch.cat([sides, sides], -1)).square().sum(-1)


def mismatch(ours: Detections, theirs: Detections) -> Tensor:
    """A divergence between two sets of boxes in any order, in which each is compared with the most similar other."""
    return _unmatched(ours, theirs) + _unmatched(theirs, ours)


def _unmatched(ours: Detections, theirs: Detections) -> Tensor:
    """The share of their boxes' squared scores that the most similar box of ours does not account for."""
    missed = theirs[1].new_zeros(())
    for boxes, scores, labels, true_boxes, true_scores, true_labels in zip(*ours, *theirs, strict=True):
        unlike = box_errors(boxes[:, None], true_boxes).tanh().where(labels[:, None] == true_labels, 1.0)
        errors = (scores[:, None] - true_scores).square() + true_scores.square() * unlike
        missed = missed + errors.amin(0).minimum(true_scores.square()).sum()
    return missed / theirs[1].detach().square().sum().clamp_min(1e-3)
