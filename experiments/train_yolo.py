"""Trains a YOLO11n on blood cells from scratch, in about five minutes of one core.

    train_yolo.py FOLDER/data/bccd OUT/yolo

It writes best.pt, and the data in YOLO's layout with a data.yaml. ultralytics is under the AGPL.
"""

import argparse
import os
import shutil
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_map

CLASSES = ("Platelets", "RBC", "WBC")
SIZE, BATCH, GREY = 256, 8, 114 / 255


def write_dataset(voc: Path, out: Path) -> None:
    for split in ("train", "val", "test"):
        images, labels = out / "images" / split, out / "labels" / split
        images.mkdir(parents=True, exist_ok=True)
        labels.mkdir(parents=True, exist_ok=True)
        for name in (voc / f"ImageSets/Main/{split}.txt").read_text().split():
            shutil.copy(voc / f"JPEGImages/{name}.jpg", images)
            annotation, lines = ElementTree.parse(voc / f"Annotations/{name}.xml"), []
            width, height = (float(annotation.findtext(f"size/{side}", "")) for side in ("width", "height"))
            for cell in annotation.iter("object"):
                x1, y1, x2, y2 = (float(cell.findtext(f"bndbox/{at}", "")) for at in ("xmin", "ymin", "xmax", "ymax"))
                box = (x1 + x2) / 2 / width, (y1 + y2) / 2 / height, (x2 - x1) / width, (y2 - y1) / height
                if x2 > x1 and y2 > y1:
                    lines.append(f"{CLASSES.index(cell.findtext('name'))} {' '.join(f'{each:.6f}' for each in box)}\n")
            (labels / f"{name}.txt").write_text("".join(lines))
    (out / "data.yaml").write_text(f"train: images/train\nval: images/val\ntest: images/test\nnames: {list(CLASSES)}\n")


def read_training_set(out: Path) -> list[tuple[Tensor, Tensor]]:
    """Each image at the width that the model sees, with rows of a label and a box."""
    examples = []
    for path in sorted((out / "images/train").iterdir()):
        with Image.open(path) as image:
            pixels = np.array(image.resize((SIZE, SIZE * image.height // image.width), Image.Resampling.BILINEAR))
        rows = np.loadtxt(out / f"labels/train/{path.stem}.txt", np.float32, ndmin=2)
        examples.append((torch.from_numpy(pixels).permute(2, 0, 1) / 255, torch.from_numpy(rows)))
    return examples


def augmented(examples: list[tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    """Flipped, scaled and shifted, with the letterbox's grey beyond the edges."""
    images, count = torch.stack([image for image, _ in examples]), len(examples)
    scales = (0.85 + 0.3 * torch.rand(count, 1)) * (2 * torch.randint(2, (count, 2)) - 1)
    shifts = 0.2 * (torch.rand(count, 2) - 0.5)
    inverse = torch.cat([torch.diag_embed(1 / scales), (-2 * shifts / scales)[..., None]], 2)
    grid = F.affine_grid(inverse, list(images.shape), align_corners=False)
    images = F.grid_sample(images - GREY, grid, align_corners=False) + GREY
    owners = torch.cat([torch.full((len(rows),), at) for at, (_, rows) in enumerate(examples)])
    rows = torch.cat([rows for _, rows in examples])
    centres, sides = (rows[:, 1:3] - 0.5) * scales[owners] + 0.5 + shifts[owners], rows[:, 3:] * scales[owners].abs()
    low, high = (centres - sides / 2).clamp(0, 1), (centres + sides / 2).clamp(0, 1)
    kept = (high - low).prod(1) > 0.4 * sides.prod(1)
    boxes = torch.cat([(low + high) / 2, high - low], 1)
    return {"img": images, "batch_idx": owners[kept].float(), "cls": rows[kept, 0], "bboxes": boxes[kept]}


def train(examples: list[tuple[Tensor, Tensor]], seconds: float, file: Path) -> None:
    """ultralytics' own trainer spends such a budget on its warm-up and its mosaics, so only its loss is used."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", nc=len(CLASSES), verbose=False)
    model.names, model.args = dict(enumerate(CLASSES)), get_cfg()
    model = model.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    criterion, optimizer = model.init_criterion(), torch.optim.AdamW(model.parameters(), weight_decay=0.01, fused=True)
    has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    started, step = time.process_time(), 0
    while (progress := (time.process_time() - started) / seconds) < 1:
        optimizer.param_groups[0]["lr"] = 4e-3 * min(progress / 0.05 + 0.01, 1.02 - progress)
        batch = augmented([examples[at] for at in torch.randperm(len(examples))[:BATCH]])
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
            found = model(batch["img"].contiguous(memory_format=torch.channels_last))
        loss = criterion(tree_map(Tensor.float, found), batch)[0].sum()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        step += 1
        if step % 100 == 0:
            print(f"step {step}, {progress:.0%} of the time: loss {loss.item() / BATCH:.2f}", flush=True)
    model.args = {"imgsz": SIZE, "task": "detect"}
    model = model.eval().to(memory_format=torch.contiguous_format).half()
    torch.save({"model": model, "train_args": model.args}, file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bccd", type=Path, help="the data, in Pascal VOC's layout")
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=270, help="of processor time")
    options = parser.parse_args()
    torch.manual_seed(0)
    write_dataset(options.bccd, options.out)
    with tempfile.TemporaryDirectory() as settings:
        # Otherwise ultralytics sends analytics, and writes its settings into the home folder.
        os.environ.update(YOLO_OFFLINE="1", YOLO_CONFIG_DIR=settings, YOLO_VERBOSE="0")
        train(read_training_set(options.out), options.seconds, options.out / "best.pt")


if __name__ == "__main__":
    main()
