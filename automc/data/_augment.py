import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view


def _crop(images: np.ndarray, generator: torch.Generator) -> np.ndarray:
    count, height, width, channels = images.shape
    top, left = height // 8, width // 8
    padded = np.zeros((count, height + 2 * top, width + 2 * left, channels), images.dtype)
    padded[:, top : top + height, left : left + width] = images
    y, x = (torch.randint(2 * margin + 1, (count,), generator=generator).numpy() for margin in (top, left))
    return sliding_window_view(padded, (1, height, width, channels))[np.arange(count), y, x, 0, 0]


def _flip(images: np.ndarray, generator: torch.Generator) -> np.ndarray:
    chosen = np.flatnonzero(torch.randint(2, (len(images),), generator=generator).numpy())
    images[chosen] = images[chosen].take(np.arange(images.shape[2])[::-1], axis=2)
    return images


# Each takes a batch laid out as N, H, W, C, and may overwrite it. torchvision's draw once for a whole batch,
# and from the global generator.
AUGMENTATIONS = {"crop": _crop, "flip": _flip}
