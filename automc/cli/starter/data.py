"""The 1,797 handwritten digits that come with scikit-learn, enlarged to 16×16."""

import torch
from sklearn.datasets import load_digits
from torch.nn.functional import interpolate
from torch.utils.data import Dataset


class Digits(Dataset[tuple[torch.Tensor, int]]):
    """Images of digits, each with its label."""

    def __init__(self, images: torch.Tensor, labels: torch.Tensor) -> None:
        self.images = images
        self.labels = labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.images[index], int(self.labels[index])


def load() -> dict[str, Digits]:
    """automc takes any datasets of (input, label), already preprocessed. `validation` and `test` are optional."""
    digits = load_digits()
    pixels = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    images = interpolate(pixels, size=16, mode="bilinear")
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    splits = {"train": order[:1024], "validation": order[1024:1424], "test": order[1424:]}
    return {name: Digits(images[rows], labels[rows]) for name, rows in splits.items()}
