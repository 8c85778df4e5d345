"""torchvision's detectors, whose forward ends in steps that depend on the data: proposals, thresholds and NMS.

Pruning and distillation work on the dense part before those steps. The file that ships holds the whole detector.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Steps of an evenly spread sequence in four dimensions (Roberts, 2018).
_SPREAD = torch.tensor([0.8567, 0.7339, 0.6287, 0.5386])


def is_detector(model: nn.Module) -> bool:
    # torchvision takes seconds to import, and a model cannot be one of its own unless that has been done.
    family = sys.modules.get("torchvision.models.detection")
    return family is not None and isinstance(model, family.FasterRCNN | family.ssd.SSD)


def count_classes(model: Any) -> int:
    """The background included."""
    if hasattr(model, "roi_heads"):
        return model.roi_heads.box_predictor.cls_score.out_features
    return model.head.classification_head.num_columns


def input_side(model: Any) -> int:
    """That of the square image which the detector does not resize."""
    transform = model.transform
    return transform.fixed_size[0] if transform.fixed_size else min(transform.min_size[-1], transform.max_size)


def dense_outputs(model: Any, images: Tensor) -> list[Tensor]:
    """Pairs of class logits and box offsets, with a row for each anchor or region."""
    transform, (height, width) = model.transform, map(int, images.shape[2:])
    # The model's own transform copies the images one by one into a new batch, where a trace loses them.
    mean, std = (images.new_tensor(values)[:, None, None] for values in (transform.image_mean, transform.image_std))
    scale = min(transform.min_size[-1] / min(height, width), transform.max_size / max(height, width))
    size = transform.fixed_size[::-1] if transform.fixed_size else (int(height * scale), int(width * scale))
    images = (images - mean) / std
    if tuple(size) != (height, width):
        images = F.interpolate(images, size, mode="bilinear")
    if any(below_and_right := [-side % transform.size_divisible for side in size]):
        images = F.pad(images, (0, below_and_right[1], 0, below_and_right[0]))
    return _heads(model, model.backbone(images), size)


def dense_outputs_and_loss(model: Any, images: Tensor, targets: list[dict[str, Tensor]]) -> tuple[list[Tensor], Tensor]:
    """With the detector's own training loss, from one pass through its backbone."""
    seen: dict[str, Any] = {}
    model.transform.eval()  # In training it may choose another size than the teacher's.
    with (
        model.transform.register_forward_hook(lambda _, __, output: seen.update(size=output[0].image_sizes[0])),
        model.backbone.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last)),
        model.backbone.register_forward_hook(lambda _, __, output: seen.update(features=output)),
    ):
        losses = model(list(images), targets)
    return _heads(model, seen["features"], seen["size"]), torch.stack([each.float() for each in losses.values()]).sum()


def detections(model: Any, images: Tensor) -> list[Tensor]:
    """Boxes in pixels, scores and labels, the best first. Each image's are filled up with zeros to the same number."""
    most = getattr(model, "roi_heads", model).detections_per_img
    found = model([images[at] for at in range(len(images))])

    def filled(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(most, *values.shape[1:])])[:most]

    return [torch.stack([filled(each[key]) for each in found]) for key in ("boxes", "scores", "labels")]


def _heads(model: Any, features: Any, size: tuple[int, int]) -> list[Tensor]:
    features = {"0": features} if isinstance(features, Tensor) else features
    maps = list(features.values())
    if not hasattr(model, "roi_heads"):
        outputs = model.head(maps)
        return [outputs["cls_logits"], outputs["bbox_regression"]]
    count, heads = len(maps[0]), model.roi_heads
    objectness, shifts = (
        torch.cat([level.permute(0, 2, 3, 1).reshape(count, -1, columns) for level in levels], 1)
        for levels, columns in zip(model.rpn.head(maps), (1, 4), strict=True)
    )
    # Two models compare only on the same regions, so fixed ones stand in for the proposals.
    regions = _regions(model.rpn._post_nms_top_n["testing"], size).to(maps[0].device)
    pooled = heads.box_roi_pool(features, [regions] * count, [size] * count)
    logits, offsets = (each.reshape(count, len(regions), -1) for each in heads.box_predictor(heads.box_head(pooled)))
    return [F.pad(objectness, (1, 0)), shifts, logits, offsets]


def _regions(count: int, size: tuple[int, int]) -> Tensor:
    draws = torch.arange(1, count + 1)[:, None] * _SPREAD % 1
    sides = 0.06 * 10 ** (0.8 * draws[:, 2:3] + 0.2 * torch.stack([draws[:, 3], 1 - draws[:, 3]], 1))
    corners = draws[:, :2] * (1 - sides)
    return torch.cat([corners, corners + sides], 1) * torch.tensor([size[1], size[0]] * 2)
