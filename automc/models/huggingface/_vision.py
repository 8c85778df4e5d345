"""The heads of image models."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from automc.models._adapter import call
from automc.models.huggingface._head import ClassifierAdapter, HeadAdapter, label_names


class ImageClassifierAdapter(ClassifierAdapter):
    """Classifies an image."""

    name = "image_classification"
    auto_class = "AutoModelForImageClassification"
    architectures = ("ForImageClassification", "ForImageClassificationWithTeacher")


class ImageEmbeddingAdapter(HeadAdapter):
    """A backbone, such as DINOv2, whose pooled output is an image's embedding."""

    name = "image_embedding"
    auto_class = "AutoModel"
    architectures = ("Model",)
    tasks = ("embedding",)
    task = "embedding"

    def training_outputs(self, inputs: Any) -> list[Tensor]:
        outputs = call(self.model, inputs)
        if outputs.get("pooler_output") is not None:
            return [outputs.pooler_output.flatten(1)]
        hidden = outputs.last_hidden_state
        # The class token of a transformer, or the mean of a feature map.
        return [hidden[:, 0] if hidden.ndim == 3 else hidden.flatten(2).mean(2)]


class ImageDetectorAdapter(HeadAdapter):
    """A detector of DETR's kind, which gives logits and a box for each of its queries, and needs no NMS."""

    name = "object_detection"
    auto_class = "AutoModelForObjectDetection"
    architectures = ("ForObjectDetection",)
    tasks = ("detection",)
    task = "detection"
    nms_iou = 1.0

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.class_count = model.config.num_labels
        self.class_names = label_names(model.config)

    def decoder(self, batch: Any) -> Callable[..., tuple[Tensor, Tensor, Tensor]]:
        return partial(_decode_queries, self.model.config.num_labels)

    def training_outputs(self, inputs: Any) -> list[Tensor]:
        outputs = call(self.model, inputs)
        return [outputs.logits, outputs.pred_boxes]

    def output_names(self, count: int) -> list[str]:
        return ["logits", "pred_boxes"]


class ImageSegmenterAdapter(HeadAdapter):
    """Gives each class's logits for each pixel, or for a coarser grid, as SegFormer does."""

    name = "semantic_segmentation"
    auto_class = "AutoModelForSemanticSegmentation"
    architectures = ("ForSemanticSegmentation",)
    tasks = ("segmentation",)
    task = "segmentation"


def _decode_queries(classes: int, logits: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """DETR and YOLOS add a class for no object to a softmax; their successors have a sigmoid for each class."""
    probabilities = logits.softmax(-1)[..., :classes] if logits.shape[-1] > classes else logits.sigmoid()
    scores, labels = probabilities.max(-1)
    centres, sides = boxes.chunk(2, -1)
    return torch.cat([centres - sides / 2, centres + sides / 2], -1), scores, labels


VISION_HEADS: tuple[type[HeadAdapter], ...] = (
    ImageClassifierAdapter,
    ImageEmbeddingAdapter,
    ImageDetectorAdapter,
    ImageSegmenterAdapter,
)
"""The classifier comes first."""
