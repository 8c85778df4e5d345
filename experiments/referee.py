#!/usr/bin/env python3
"""Judge an exported image classifier against its baseline, using none of automc's code.

    referee.py BASELINE.onnx CANDIDATE.onnx --data data/cifar10/test.parquet

Prints JSON: both top-1 accuracies, the measured speed-up, and both sizes on disk. A file that takes smaller images
than the data's gets them resized, outside the timing.
"""

import argparse
import io
import json
import os
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, when onnxruntime is imported.

import numpy as np
import onnxruntime as ort
import pyarrow.parquet as pq
from PIL import Image

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Classifier:
    """One ONNX file on one CPU thread."""

    def __init__(self, path: Path) -> None:
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        self._session = ort.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._input, self.size = self._session.get_inputs()[0].name, self._session.get_inputs()[0].shape[-1]
        # Weights may sit beside the graph, as NAME.onnx.data.
        self.bytes = sum(file.stat().st_size for file in path.parent.glob(f"{path.name}*"))

    def __call__(self, image: np.ndarray) -> np.ndarray:
        return self._session.run(None, {self._input: image[None]})[0][0]


def read_images(path: Path, mean: list[float], std: list[float]) -> tuple[np.ndarray, np.ndarray]:
    table = pq.read_table(path)
    files = (io.BytesIO(row["bytes"]) for row in table["image"].to_pylist())
    pixels = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in files]).astype(np.float32)
    scaled = (pixels / 255 - np.float32(mean)) / np.float32(std)
    return np.ascontiguousarray(scaled.transpose(0, 3, 1, 2)), table["label"].to_numpy()


def resized(images: np.ndarray, size: int | str) -> np.ndarray:
    """A free axis has a name in place of a size."""
    if isinstance(size, str) or size == images.shape[-1]:
        return images
    planes = [
        [Image.fromarray(plane).resize((size, size), Image.Resampling.BILINEAR) for plane in image] for image in images
    ]
    return np.array(planes, dtype=np.float32)


def accuracy(model: Classifier, images: np.ndarray, labels: np.ndarray) -> float:
    return float(
        100
        * np.mean(
            [model(image).argmax() == label for image, label in zip(resized(images, model.size), labels, strict=True)]
        )
    )


def seconds(model: Classifier, image: np.ndarray) -> float:
    model(image)  # The other model has just evicted this one from the caches.
    runs = []
    for _ in range(5):
        start = time.perf_counter()
        model(image)
        runs.append(time.perf_counter() - start)
    return float(np.median(runs))


def speedup(baseline: Classifier, candidate: Classifier, image: np.ndarray, window: float = 20) -> float:
    """Time both in turn for `window` seconds, and compare their quietest moments.

    A busy neighbour slows int8 and float code unequally, so even a ratio of medians drifts by a tenth.
    """
    runs = [(model, resized(image[None], model.size)[0]) for model in (baseline, candidate)]
    timings, end = [], time.monotonic() + window
    while time.monotonic() < end:
        timings.append([seconds(*run) for run in runs])
    before, after = np.quantile(timings, 0.02, axis=0)
    return float(before / after)


def judge(baseline_path: Path, candidate_path: Path, images: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    baseline, candidate = Classifier(baseline_path), Classifier(candidate_path)
    return {
        "baseline_accuracy": round(accuracy(baseline, images, labels), 2),
        "accuracy": round(accuracy(candidate, images, labels), 2),
        "speedup": round(speedup(baseline, candidate, images[0]), 3),
        "baseline_bytes": baseline.bytes,
        "bytes": candidate.bytes,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baseline", type=Path)
    parser.add_argument("candidate", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="Parquet with `image` and `label` columns")
    parser.add_argument("--mean", type=float, nargs=3, default=IMAGENET_MEAN)
    parser.add_argument("--std", type=float, nargs=3, default=IMAGENET_STD)
    parser.add_argument("--classes", type=int, nargs="+", help="the labels in the order of the model's outputs")
    args = parser.parse_args()
    images, labels = read_images(args.data, args.mean, args.std)
    if args.classes:
        labels = np.array([args.classes.index(label) for label in labels])
    print(json.dumps(judge(args.baseline, args.candidate, images, labels)))


if __name__ == "__main__":
    main()
