"""Turns a YOLO's outputs for each cell into boxes, without the model."""

from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor


@dataclass(frozen=True)
class Grid:
    """The cells of an image. Outputs may be for a scaled image, as where its size is searched."""

    height: int
    width: int
    strides: tuple[float, ...]

    def decode(self, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The boxes' corners, scores and labels.

        `output` is a file's [batch, 4 + classes, cells]: centres and sides in pixels, then the probabilities.
        """
        height, width = self._size(output.shape[2])
        rows, pixels = output.transpose(1, 2), output.new_tensor([width, height])
        centres, sides = rows[..., :2] / pixels, rows[..., 2:4] / pixels
        scores, labels = rows[..., 4:].max(-1)
        return torch.cat([centres - sides / 2, centres + sides / 2], -1), scores, labels

    def predictions(self, sides: Tensor, logits: Tensor) -> Tensor:
        """A file's output, from the head's logits for the distances to each box's sides and for the classes."""
        height, width = self._size(logits.shape[2])
        levels = [
            torch.cartesian_prod(torch.arange(s / 2, height, s), torch.arange(s / 2, width, s), torch.tensor([s]))
            for s in self.strides
        ]
        y, x, stride = torch.cat(levels).T.to(logits.device)
        distances = sides.float() if sides.shape[1] == 4 else expected_distances(sides, sides.shape[1] // 4)
        before, after = (distances * stride).chunk(2, 1)
        return torch.cat([torch.stack([x, y]) + (after - before) / 2, before + after, logits.float().sigmoid()], 1)

    def _size(self, cells: int) -> tuple[int, int]:
        scale = sqrt(cells / sum(self.height * self.width / stride**2 for stride in self.strides))
        return round(self.height * scale), round(self.width * scale)


def expected_distances(logits: Tensor, bins: int) -> Tensor:
    """The mean of each box side's distribution, in strides."""
    probabilities = logits.float().reshape(logits.shape[0], 4, bins, -1).softmax(2)
    return (probabilities * torch.arange(bins, device=logits.device)[:, None]).sum(2)
