"""Finds a bright disc in noise, pixel by pixel."""

import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset


def build() -> nn.Module:
    layers = [nn.Conv2d(1, 24, 3, padding=1), nn.ReLU(), nn.Conv2d(24, 24, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(24, 2, 1))


def discs(count: int) -> Dataset:
    places = torch.stack(torch.meshgrid(torch.arange(16), torch.arange(16), indexing="ij"))
    masks = (places - 16 * torch.rand(count, 2, 1, 1)).norm(dim=1) < 5
    return TensorDataset(masks[:, None] + 0.4 * torch.randn(count, 1, 16, 16), masks.long())


def load() -> dict[str, Dataset]:
    return {"train": discs(600), "validation": discs(200)}
