import torch
from torch.utils.data import Dataset, TensorDataset


def load() -> dict[str, Dataset]:
    x = torch.randn(2000, 6)
    return {"train": TensorDataset(x, torch.stack([x[:, 0] * x[:, 1] > 0.3, x[:, 2].abs() > x[:, 3]], 1).float())}
