"""A user's own file: a model, its data and a reward."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        return torch.relu(x + self.norm2(self.conv2(torch.relu(self.norm1(self.conv1(x))))))


class Net(nn.Module):
    def __init__(self, width=32, classes=4):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), nn.ReLU())
        self.blocks = nn.Sequential(Block(width), Block(width))
        self.head = nn.Linear(width, classes)

    def forward(self, x):
        return self.head(self.blocks(self.stem(x)).mean((2, 3)))


def examples(count, seed):
    """Noise, with one of three channels brighter, or none."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    return torch.randn(count, 3, 8, 8, generator=generator) + 0.6 * torch.eye(4, 3)[labels][..., None, None], labels


def load():
    sizes = {"train": 512, "validation": 400, "test": 201}
    return {name: TensorDataset(*examples(size, seed)) for seed, (name, size) in enumerate(sizes.items())}


def fewest_parameters(candidate, baseline):
    return candidate.score - 50 * candidate.params / baseline.params
