"""A deep network and a large one, with random weights and data."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset


class Block(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(w, w, 3, padding=1, bias=False),
            nn.BatchNorm2d(w),
            nn.ReLU(),
            nn.Conv2d(w, w, 3, padding=1, bias=False),
            nn.BatchNorm2d(w),
        )
        nn.init.constant_(self.body[4].weight, 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(x + self.body(x))


def deep(blocks: int = 15, w: int = 16) -> nn.Module:
    """2 * blocks + 2 small layers."""
    return nn.Sequential(
        nn.Conv2d(3, w, 3, padding=1),
        *[Block(w) for _ in range(blocks)],
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(w, 10),
    )


class FeedForward(nn.Module):
    def __init__(self, w: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(w, 4 * w), nn.ReLU(), nn.Linear(4 * w, w))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def big(blocks: int = 12, w: int = 1024) -> nn.Module:
    """100.8 M parameters, 403 MB."""
    return nn.Sequential(nn.Linear(64, w), *[FeedForward(w) for _ in range(blocks)], nn.Linear(w, 10))


def images() -> dict[str, TensorDataset]:
    return {
        n: TensorDataset(torch.randn(k, 3, 1, 1) * 3 + torch.randn(k, 3, 4, 4))
        for n, k in (("train", 512), ("validation", 256))
    }


def rows() -> dict[str, TensorDataset]:
    return {n: TensorDataset(torch.randn(k, 64)) for n, k in (("train", 512), ("validation", 256))}
