"""Code that knows nothing of automc. It tags each token of a sequence, and pads each batch to its own length."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

IGNORED = -100


class Tagger(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.layers = nn.Sequential(nn.Linear(16, 96), nn.ReLU(), nn.Linear(96, 3))

    def forward(self, tokens: Tensor) -> dict[str, Tensor]:
        return {"logits": self.layers(self.embed(tokens))}


def collate(sequences: list[Tensor]) -> dict[str, Tensor]:
    tags = pad_sequence([tokens % 3 for tokens in sequences], batch_first=True, padding_value=IGNORED)
    return {"tokens": pad_sequence(sequences, batch_first=True), "tags": tags}


def loaders() -> dict[str, DataLoader]:
    def loader(count: int, shuffle: bool) -> DataLoader:
        sequences = [torch.randint(1, 20, (int(length),)) for length in torch.randint(3, 30, (count,))]
        return DataLoader(sequences, batch_size=8, shuffle=shuffle, collate_fn=collate)

    return {"train": loader(200, True), "validation": loader(60, False)}


def train_one_epoch(model: nn.Module, loader: DataLoader) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    for batch in loader:
        optimizer.zero_grad()
        F.cross_entropy(model(batch["tokens"])["logits"].transpose(1, 2), batch["tags"]).backward()
        optimizer.step()


def accuracy(model: nn.Module, loader: DataLoader) -> float:
    model.eval()
    right = [(model(each["tokens"])["logits"].argmax(2) == each["tags"])[each["tags"] != IGNORED] for each in loader]
    return 100 * torch.cat(right).float().mean().item()
