"""Removes noise from smooth grey images. Super-resolution and deblurring differ only in the model and the pairs."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

import automc


class Denoising(automc.Task):
    metric = "PSNR"

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.l1_loss(outputs, targets)

    def score(self, outputs: Tensor, targets: Tensor) -> float:
        """The mean of the images' PSNRs, in dB, for pixels from 0 to 1."""
        errors = (outputs.clamp(0, 1) - targets).square().mean((1, 2, 3))
        return (-10 * errors.clamp_min(1e-10).log10()).mean().item()


class Denoiser(nn.Module):
    """Predicts the noise and subtracts it, as DnCNN does."""

    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()]
        self.noise = nn.Sequential(*layers, nn.Conv2d(32, 1, 3, padding=1))

    def forward(self, images: Tensor) -> Tensor:
        return images - self.noise(images)


def patches(count: int) -> Dataset:
    clean = F.interpolate(torch.rand(count, 1, 3, 3), (16, 16), mode="bilinear")
    return TensorDataset(clean + 0.1 * torch.randn_like(clean), clean)


def load() -> dict[str, Dataset]:
    return {"train": patches(600), "validation": patches(200)}
