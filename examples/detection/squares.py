"""Finds a red or a green square, with a small SSD."""

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD
from torchvision.ops import Conv2dNormActivation as Conv


def build() -> nn.Module:
    backbone = nn.Sequential(Conv(3, 16, stride=2), Conv(16, 32, stride=2), Conv(32, 32, stride=2))
    backbone.out_channels = [32]
    anchors = DefaultBoxGenerator([[]], scales=[0.35, 0.5])
    return SSD(backbone, anchors, (32, 32), num_classes=3, detections_per_img=5)


def square() -> tuple[Tensor, dict[str, Tensor]]:
    (x, y), side, label = torch.randint(16, (2,)).tolist(), int(torch.randint(10, 16, ())), int(torch.randint(1, 3, ()))
    image = torch.rand(3, 32, 32) / 4
    image[label - 1, y : y + side, x : x + side] = 1
    return image, {"boxes": torch.tensor([[x, y, x + side, y + side]]).float(), "labels": torch.tensor([label])}


def load() -> dict[str, list]:
    return {"train": [square() for _ in range(300)], "validation": [square() for _ in range(100)]}
