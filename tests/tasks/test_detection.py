"""From files to the score, against pycocotools on the original pixels."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from automc.config import DataConfig
from automc.core import InputError
from automc.data import BoxTargets, load_data
from automc.tasks import DecodedDetection

IDS = (2, 5, 90)


@pytest.mark.parametrize(("resize", "metric"), [("stretch", "map"), ("letterbox", "map"), ("letterbox", "map50")])
def test_the_score_equals_pycocotools(tmp_path, resize, metric):
    random, images, true, found = np.random.default_rng(0), [], [], []
    boxes, scores, labels = torch.zeros(12, 8, 4), torch.zeros(12, 8), torch.zeros(12, 8, dtype=torch.int64)
    for at in range(12):
        width, height = ((64, 32), (32, 64), (64, 64))[at % 3]
        Image.new("RGB", (width, height)).save(tmp_path / f"{at}.png")
        images.append({"id": 3 * at + 7, "file_name": f"{at}.png", "width": width, "height": height})
        frame = np.array([width, height] * 2) if resize == "stretch" else np.full(4, 64)
        margin = (frame - [width, height] * 2) / 2
        for place in range(at % 5 * 2):
            box, label = [*random.uniform(0, 16, 2), *random.uniform(6, 14, 2)], int(random.integers(3))
            shared = {"image_id": 3 * at + 7, "category_id": IDS[label]}
            true.append(shared | {"id": len(true) + 1, "bbox": box, "area": 50, "iscrowd": int(place == 3)})
            guess = box + random.normal(0, 0.8, 4)
            found.append(shared | {"bbox": guess.tolist(), "score": random.uniform(0.1, 1)})
            boxes[at, place] = torch.tensor((np.r_[guess[:2], guess[:2] + guess[2:]] + margin) / frame)
            scores[at, place], labels[at, place] = found[-1]["score"], label
    categories = [{"id": each, "name": f"kind {each}"} for each in IDS]
    file = tmp_path / "boxes.json"
    file.write_text(json.dumps({"info": {}, "images": images, "annotations": true, "categories": categories}))
    reference = COCOeval(truth := COCO(file), truth.loadRes(found), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()

    files = {"annotations": str(file), "images": str(tmp_path)}
    config = DataConfig(train=files, validation=files, image={"size": 32, "resize": resize})
    targets = load_data(config, 0, BoxTargets()).validation.targets
    score = DecodedDetection(metric, None, 1.0).score([boxes, scores, labels], targets)
    assert 20 < score == pytest.approx(100 * reference.stats[int(metric == "map50")], abs=1e-4)


def test_overlapping_boxes_of_one_class_are_suppressed_and_pixels_are_refused():
    boxes = torch.tensor([[[0, 0, 0.5, 0.5], [0, 0, 0.5, 0.4], [0, 0, 0.5, 0.4]]])
    outputs, task = (
        [boxes, torch.tensor([[0.9, 0.8, 0.7]]), torch.tensor([[0, 0, 1]])],
        DecodedDetection("map", None, 0.45),
    )
    assert task.detections(outputs)[1][0, :3].tolist() == pytest.approx([0.9, 0.7, 0])
    assert task.divergence(outputs, outputs) == 0
    with pytest.raises(InputError, match="fractions"):
        task.check([320 * boxes + 9, *outputs[1:]], torch.zeros(1, 1, 6), 2)


def test_candidates_from_another_grid_are_matched_with_the_originals():
    boxes, task = torch.tensor([[[0, 0, 0.5, 0.5], [0.5, 0.5, 1, 1], [0, 0.5, 0.5, 1]]]), DecodedDetection("map")
    original = [boxes, torch.tensor([[0.9, 0.0, 0.8]]), torch.tensor([[0, 0, 1]])]
    fewer = [each[:, [2, 0]] for each in original]
    assert task.divergence(fewer, original) == 0
    assert (
        0
        < task.divergence([fewer[0] + 0.02, *fewer[1:]], original)
        < task.divergence([*fewer[:2], 1 - fewer[2]], original)
    )
