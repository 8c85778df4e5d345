from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.core import InputError
from automc.models._adapter import ModelAdapter, is_library_instance

# Steps of a low-discrepancy sequence in four dimensions (Roberts, 2018).
_SEQUENCE_STEPS = torch.tensor([0.8567, 0.7339, 0.6287, 0.5386])


class TorchvisionDetectorAdapter(ModelAdapter):
    """Faster R-CNN and SSD, whose forward ends in steps that depend on the data: proposals, thresholds and NMS.

    Pruning and distillation work on the dense part before those steps. The exported file holds the whole detector.
    """

    task = "detection"
    free_batch = False
    needs_training_mode = True

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._two_stage = hasattr(model, "roi_heads")
        if not self._two_stage:
            self.class_count = model.head.classification_head.num_columns
        elif model.roi_heads.has_mask() or model.roi_heads.has_keypoint():
            raise InputError("Mask R-CNN and Keypoint R-CNN are not supported: the file would give only boxes")
        else:
            self.class_count = model.roi_heads.box_predictor.cls_score.out_features

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return is_library_instance(model, "torchvision.models.detection.faster_rcnn", "FasterRCNN") or (
            is_library_instance(model, "torchvision.models.detection.ssd", "SSD")
        )

    def image_settings(self) -> dict[str, Any]:
        """The square image that the detector does not resize."""
        transform = self.model.transform
        side = transform.fixed_size[0] if transform.fixed_size else min(transform.min_size[-1], transform.max_size)
        return {"size": side, "channels": 3}

    def training_outputs(self, inputs: Tensor) -> list[Tensor]:
        """Pairs of class logits and box offsets, with a row for each anchor or region."""
        transform, (height, width) = self.model.transform, map(int, inputs.shape[2:])
        # The model's own transform copies the images one by one into a new batch, where a trace loses them.
        mean, std = (inputs.new_tensor(values)[:, None, None] for values in (transform.image_mean, transform.image_std))
        scale = min(transform.min_size[-1] / min(height, width), transform.max_size / max(height, width))
        size = transform.fixed_size[::-1] if transform.fixed_size else (int(height * scale), int(width * scale))
        images = (inputs - mean) / std
        if tuple(size) != (height, width):
            images = F.interpolate(images, size, mode="bilinear")
        below, right = (-side % transform.size_divisible for side in size)
        if below or right:
            images = F.pad(images, (0, right, 0, below))
        return self._head_outputs(self.model.backbone(images), size)

    def training_outputs_and_loss(
        self, images: Tensor, targets: list[dict[str, Tensor]]
    ) -> tuple[list[Tensor], Tensor]:
        """`training_outputs` and the detector's own loss, from one pass through its backbone."""
        transform, backbone = self.model.transform, self.model.backbone
        seen: dict[str, Any] = {}
        transform.eval()  # In training it may choose another size than the teacher's.
        with (
            transform.register_forward_hook(lambda _, __, output: seen.update(size=output[0].image_sizes[0])),
            backbone.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last)),
            backbone.register_forward_hook(lambda _, __, output: seen.update(features=output)),
        ):
            losses = self.model(list(images), targets)
        loss = torch.stack([each.float() for each in losses.values()]).sum()
        return self._head_outputs(seen["features"], seen["size"]), loss

    def file_outputs(self, inputs: Tensor) -> list[Tensor]:
        """Boxes in pixels, scores and labels, the best first. Each image's are padded with zeros to the same number."""
        most = (self.model.roi_heads if self._two_stage else self.model).detections_per_img
        found = self.model([inputs[at] for at in range(len(inputs))])

        def padded(values: Tensor) -> Tensor:
            return torch.cat([values, values.new_zeros(most, *values.shape[1:])])[:most]

        return [torch.stack([padded(each[key]) for each in found]) for key in self.output_names(3)]

    def output_names(self, count: int) -> list[str]:
        return ["boxes", "scores", "labels"]

    def _head_outputs(self, features: Any, size: tuple[int, int]) -> list[Tensor]:
        features = {"0": features} if isinstance(features, Tensor) else features
        maps = list(features.values())
        if not self._two_stage:
            outputs = self.model.head(maps)
            return [outputs["cls_logits"], outputs["bbox_regression"]]
        count, heads, rpn = len(maps[0]), self.model.roi_heads, self.model.rpn
        objectness, shifts = (
            torch.cat([level.permute(0, 2, 3, 1).reshape(count, -1, columns) for level in levels], 1)
            for levels, columns in zip(rpn.head(maps), (1, 4), strict=True)
        )
        # Two models compare only on the same regions, so fixed ones stand in for the proposals.
        regions = _fixed_regions(rpn._post_nms_top_n["testing"], size).to(maps[0].device)
        pooled = heads.box_roi_pool(features, [regions] * count, [size] * count)
        predictions = heads.box_predictor(heads.box_head(pooled))
        logits, offsets = (each.reshape(count, len(regions), -1) for each in predictions)
        return [F.pad(objectness, (1, 0)), shifts, logits, offsets]


def _fixed_regions(count: int, size: tuple[int, int]) -> Tensor:
    """Boxes that are spread evenly over positions, scales and aspect ratios."""
    draws = torch.arange(1, count + 1)[:, None] * _SEQUENCE_STEPS % 1
    sides = 0.06 * 10 ** (0.8 * draws[:, 2:3] + 0.2 * torch.stack([draws[:, 3], 1 - draws[:, 3]], 1))
    corners = draws[:, :2] * (1 - sides)
    return torch.cat([corners, corners + sides], 1) * torch.tensor([size[1], size[0]] * 2)
