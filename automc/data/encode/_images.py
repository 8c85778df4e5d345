"""Decodes pictures, and resizes them to the model's input."""

import io
import math
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from automc.config import ImageConfig, height_and_width
from automc.core import InputError
from automc.data._examples import Examples, Picture
from automc.data.storage._disk_cache import CHUNK_BYTES

# Data is not trusted, and Pillow opens some other formats by running a program.
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
_CHUNK = 128
_LETTERBOX_GREY = 114


@dataclass(frozen=True)
class ImageFormat:
    """How a picture becomes the model's input."""

    width: int
    height: int
    channels: int
    resize: str | None
    crop: float
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, self.channels

    def placement(self, width: int, height: int) -> tuple[int, int, int, int]:
        """The left, top, width and height of the part of the input that a picture of this size fills."""
        if self.resize != "letterbox":
            return 0, 0, self.width, self.height
        scale = min(self.width / width, self.height / height)
        wide, high = max(round(width * scale), 1), max(round(height * scale), 1)
        return (self.width - wide) // 2, (self.height - high) // 2, wide, high

    def describe(self) -> dict[str, Any]:
        return {
            "layout": "NCHW",
            "color": "BGR" if self.bgr else "RGB" if self.channels == 3 else "grey",
            "size": [self.height, self.width],
            "resize": self.resize,
            "crop": self.crop,
            "interpolation": self.interpolation,
            "divide_by": 255,
            "mean": list(self.mean),
            "std": list(self.std),
        } | ({"pad": _LETTERBOX_GREY} if self.resize == "letterbox" else {})


def choose_format(config: ImageConfig, splits: Mapping[str, Examples]) -> ImageFormat:
    """Fill in what the config leaves open from the pictures themselves."""
    mean, std = config.mean or (0.0,), config.std or (1.0,)
    channels: int | None = config.channels
    if channels is None:
        channels = 1 if 3 not in (len(mean), len(std)) and all(map(_is_grey, splits.values())) else 3
    for key, values in (("mean", mean), ("std", std)):
        if len(values) not in (1, channels):
            raise InputError(f"data.image.{key} has {len(values)} values, for images with {channels} channel(s)")

    if config.size is None:
        with _opened(next(_pictures(splits["train"])), splits["train"], 0) as image:
            width, height = ImageOps.exif_transpose(image).size
    else:
        height, width = height_and_width(config.size)
    resize = None if config.size is None else config.resize
    mean, std = (tuple(values) * (channels // len(values)) for values in (mean, std))
    bgr = config.color == "bgr" and channels == 3
    return ImageFormat(width, height, channels, resize, config.crop, config.interpolation, mean, std, bgr)


def decode(examples: Examples, form: ImageFormat, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """The pictures as 8-bit pixels (N, H, W, C), a chunk at a time. `sizes` gets each one's own width and height."""

    def decoded(start: int, pictures: list[Picture]) -> np.ndarray:
        pixels = np.empty((len(pictures), *form.shape), np.uint8)
        for at, picture in enumerate(pictures):
            with _opened(picture, examples, start + at) as image:
                ImageOps.exif_transpose(image, in_place=True)
                sizes[start + at], fitted = image.size, _conform(image, form)
                pixels[at].data.cast("B")[:] = fitted.tobytes("raw", "BGR" if form.bgr else fitted.mode)
        return pixels

    threads = min(os.cpu_count() or 1, 8)
    step = min(max(CHUNK_BYTES // math.prod(form.shape), 1), _CHUNK)
    stream = _pictures(examples)
    with ThreadPoolExecutor(threads) as pool:
        # A chunk for each thread at a time, so that the encoded files are never all in memory.
        for first in range(0, examples.count, threads * step):
            starts = range(first, min(first + threads * step, examples.count), step)
            yield from pool.map(decoded, starts, [list(islice(stream, step)) for _ in starts])


def _pictures(examples: Examples) -> Iterator[Picture]:
    assert examples.pictures is not None
    return examples.pictures()


@contextmanager
def _opened(picture: Picture, examples: Examples, row: int) -> Iterator[Image.Image]:
    """Open a picture, and name its place in any error: Pillow finds most damage only when the pixels are used."""
    if picture is None:
        raise InputError(f"{examples.locate(row)}: the image is missing")
    try:
        if isinstance(picture, Image.Image):
            yield picture.copy()
        else:
            with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_FORMATS) as image:
                yield image
    except InputError as error:
        raise InputError(f"{examples.locate(row)}: {error}") from None
    except UnidentifiedImageError:
        raise InputError(f"{examples.locate(row)}: this is not an image in any of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{examples.locate(row)}: the image cannot be read: {error}") from None


def _is_grey(examples: Examples) -> bool:
    for row, picture in enumerate(_pictures(examples)):
        with _opened(picture, examples, row) as image:
            if Image.getmodebase(image.mode) != "L":
                return False
    return True


def _conform(image: Image.Image, form: ImageFormat) -> Image.Image:
    mode, size = "RGB" if form.channels == 3 else "L", (form.width, form.height)
    if image.mode != mode:
        image = _eight_bit(image).convert(mode)
    if image.size == size and (form.crop == 1 or form.resize is None):
        return image
    if form.resize is None:
        raise InputError(
            f"the image is {image.width}×{image.height}, but the first is {form.width}×{form.height}. "
            "Set data.image.size to resize them all"
        )
    method, margin = Image.Resampling[form.interpolation.upper()], (1 - form.crop) / 2
    if form.resize == "crop":
        return ImageOps.fit(image, size, method, bleed=margin)
    left, top = margin * image.width, margin * image.height
    x, y, wide, high = form.placement(*image.size)
    resized = image.resize((wide, high), method, (left, top, image.width - left, image.height - top))
    if resized.size == size:
        return resized
    canvas = Image.new(mode, size, (_LETTERBOX_GREY,) * form.channels)
    canvas.paste(resized, (x, y))
    return canvas


def _eight_bit(image: Image.Image) -> Image.Image:
    if image.mode == "P":
        # Pillow warns when a palette with transparency goes straight to RGB.
        return image.convert("RGBA")
    if image.mode[0] not in "IF":
        return image
    # Pillow's own conversion clips deep pixels at 255, which turns most of a 16-bit image white.
    deep = np.asarray(image)
    if image.mode == "F" or deep.min() < 0 or deep.max() > 65535:
        raise InputError("the image has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits")
    return Image.fromarray(np.rint(deep / 257).astype(np.uint8))
