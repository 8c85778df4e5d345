import torch
import torch.nn.functional as F
from torch import nn


class Net(nn.Module):
    """Pads before its stem and has a squeeze-and-excitation gate, as EfficientNets do."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.conv = nn.Conv2d(3, 16, 3, stride=2), nn.Conv2d(16, 16, 3, padding=1)
        self.squeeze, self.excite, self.head = nn.Conv2d(16, 8, 1), nn.Conv2d(8, 16, 1), nn.Linear(16, 4)

    def forward(self, images):
        features = F.silu(self.stem(F.pad(images, (0, 1, 0, 1))))
        gate = self.excite(F.silu(self.squeeze(features.mean((2, 3), keepdim=True)))).sigmoid()
        return self.head(F.relu(self.conv(features * gate)).mean((2, 3)))


def load():
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(256, 3, 16, 16, generator=generator) + 3 * torch.randn(256, 3, 1, 1, generator=generator)
    with torch.no_grad():
        return {"train": torch.utils.data.TensorDataset(images, Net()(images).argmax(1))}
