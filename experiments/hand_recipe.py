#!/usr/bin/env python3
"""What a skilled engineer does without automc, on a CIFAR ResNet: the baseline to beat.

    hand_recipe.py FOLDER --depth 56 --ratio 0.5 --seconds 1200 --out runs/recipe

Torch-Pruning removes the same share of channels inside every block, all of the time goes to
fine-tuning, and ONNX Runtime quantizes the result to int8. Writes baseline.onnx and model.onnx,
for referee.py to judge.
"""

import argparse
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, when onnxruntime is imported.

import numpy as np
import torch
import torch.nn.functional as F
import torch_pruning as tp
from cifar_resnet import Block, CifarResNet
from onnxruntime.quantization import CalibrationDataReader, QuantType, quant_pre_process, quantize_static
from referee import IMAGENET_MEAN, IMAGENET_STD, read_images
from torch import Tensor, nn


def pretrained(folder: Path, depth: int) -> nn.Module:
    saved = torch.load(folder / f"weights/cifar_resnet{depth}.th", map_location="cpu", weights_only=True)
    model = CifarResNet(depth)
    model.load_state_dict({key.removeprefix("module."): value for key, value in saved["state_dict"].items()})
    return model.eval()


def training_set(folder: Path) -> tuple[Tensor, Tensor]:
    files = sorted(folder.glob("data/cifar10/train-*.parquet"))
    images, labels = zip(*(read_images(file, IMAGENET_MEAN, IMAGENET_STD) for file in files), strict=True)
    return torch.from_numpy(np.concatenate(images)), torch.from_numpy(np.concatenate(labels)).long()


def prune(model: nn.Module, ratio: float, example: Tensor) -> None:
    graph = tp.DependencyGraph().build_dependency(model, example)
    importance = tp.importance.GroupMagnitudeImportance(p=2)
    for block in (module for module in model.modules() if isinstance(module, Block)):
        width = block.conv1.out_channels
        scores = importance(graph.get_pruning_group(block.conv1, tp.prune_conv_out_channels, list(range(width))))
        weakest = scores.argsort()[: round(width * ratio)].tolist()
        graph.get_pruning_group(block.conv1, tp.prune_conv_out_channels, weakest).prune()


def augmented_batches(images: Tensor, labels: Tensor, size: int = 64) -> Iterator[tuple[Tensor, Tensor]]:
    while True:
        for rows in torch.randperm(len(images)).split(size):
            top, left = torch.randint(9, (2,)).tolist()
            batch = F.pad(images[rows], (4, 4, 4, 4))[..., top : top + 32, left : left + 32]
            flipped = torch.rand(len(rows), 1, 1, 1) < 0.5
            yield torch.where(flipped, batch.flip(3), batch).contiguous(memory_format=torch.channels_last), labels[rows]


def fine_tune(model: nn.Module, images: Tensor, labels: Tensor, seconds: float, lr: float) -> None:
    """SGD on a cosine schedule that follows the clock."""
    model.train().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4, nesterov=True)
    start = time.monotonic()
    for batch, target in augmented_batches(images, labels):
        done = (time.monotonic() - start) / seconds
        if done >= 1:
            break
        optimizer.param_groups[0]["lr"] = lr * (1 + math.cos(math.pi * done)) / 2
        optimizer.zero_grad()
        F.cross_entropy(model(batch), target).backward()
        optimizer.step()
    model.eval().to(memory_format=torch.contiguous_format)


def export(model: nn.Module, example: Tensor, path: Path) -> None:
    torch.onnx.export(model, (example,), path, input_names=["input"], dynamo=False)


class Calibration(CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self._feeds = ({"input": image[None].numpy()} for image in images)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantize(path: Path, images: Tensor) -> None:
    """Seven-bit weights: full-range ones overflow the AVX2 kernels."""
    quant_pre_process(path, path)
    quantize_static(
        path, path, Calibration(images), per_channel=True, reduce_range=True, activation_type=QuantType.QUInt8
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds weights/ and data/cifar10/")
    parser.add_argument("--depth", type=int, choices=(20, 56), required=True)
    parser.add_argument("--ratio", type=float, required=True, help="share of each block's inner channels to remove")
    parser.add_argument("--seconds", type=float, required=True, help="wall-clock time for fine-tuning")
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    model, (images, labels) = pretrained(args.folder, args.depth), training_set(args.folder)
    export(model, images[:1], args.out / "baseline.onnx")
    prune(model, args.ratio, images[:1])
    fine_tune(model, images, labels, args.seconds, args.lr)
    export(model, images[:1], args.out / "model.onnx")
    quantize(args.out / "model.onnx", images[torch.randperm(len(images))[:256]])


if __name__ == "__main__":
    main()
