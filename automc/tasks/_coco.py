"""Mean average precision, by pycocotools itself."""

import io
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import Tensor

from automc.data import CROWD, DIFFICULT

MOST_DETECTIONS = 100


def mean_average_precision(boxes: Tensor, scores: Tensor, labels: Tensor, targets: Tensor, only_at_50: bool) -> float:
    """COCO's mean average precision.

    Each tensor has a row for each image, filled up with scores of 0 or, in `targets`, labels of -1.

    Overlaps are the same in fractions of the input as in an image's own pixels.
    """
    true = [
        # A box whose area is out of range is ignored, which is what Pascal VOC does with a difficult one.
        _record(image, box, label) | {"iscrowd": int(flag == CROWD), "area": -1 if flag == DIFFICULT else 1}
        for image, rows in enumerate(targets.tolist())
        for *box, label, flag in rows
        if label >= 0
    ]
    found = [
        _record(image, box, label) | {"score": score, "area": 1}
        for image, rows in enumerate(zip(boxes.tolist(), scores.tolist(), labels.tolist(), strict=True))
        for box, score, label in zip(*rows, strict=True)
        if score > 0
    ]
    classes = {record["category_id"] for record in true}
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(*(_dataset(records, len(targets), classes) for records in (true, found)), "bbox")
        evaluation.params.areaRng, evaluation.params.maxDets = [[0, 2]], [MOST_DETECTIONS]
        if only_at_50:
            evaluation.params.iouThrs = np.array([0.5])
        evaluation.evaluate()
        evaluation.accumulate()
    precisions = evaluation.eval["precision"]
    return 100 * float(precisions[precisions >= 0].mean()) if (precisions >= 0).any() else 0.0


def _record(image: int, box: list[float], label: float) -> dict[str, Any]:
    return {"image_id": image, "category_id": int(label), "bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]]}


def _dataset(records: list[dict[str, Any]], images: int, classes: set[int]) -> COCO:
    dataset = COCO()
    dataset.dataset = {
        "images": [{"id": image} for image in range(images)],
        "categories": [{"id": label} for label in classes],
        "annotations": [record | {"id": number} for number, record in enumerate(records, 1)],
    }
    dataset.createIndex()
    return dataset
