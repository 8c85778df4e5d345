import torch
from torch.utils.data import Dataset, TensorDataset


def load() -> dict[str, Dataset]:
    x = torch.randn(2000, 6)
    return {"train": TensorDataset(x, x[:, 0] * x[:, 1] + x[:, 2].abs())}
