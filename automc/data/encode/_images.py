"""Decodes pictures, and resizes them to the model's input."""

import io
import math
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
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
_MOST_NAMED = 50


class UnreadableImageError(InputError):
    """An image is missing, damaged, or in a format that is not read."""


@dataclass(frozen=True)
class ImageProblems:
    """What decoding found, gathered over all the splits so that one run reports everything."""

    unreadable: set[str] = field(default_factory=set)
    transparent: set[str] = field(default_factory=set)

    def refuse_unreadable(self) -> None:
        lines = sorted(self.unreadable)
        if len(lines) > 1:
            first = f". The first {_MOST_NAMED}" if len(lines) > _MOST_NAMED else ""
            lines = [f"{len(lines)} images cannot be used{first}:", *lines[:_MOST_NAMED]]
        if lines:
            raise InputError("\n".join(lines))

    def warnings(self) -> tuple[str, ...]:
        if not self.transparent:
            return ()
        return (
            f"{len(self.transparent)} image(s) have transparent pixels, such as {min(self.transparent)}. Alpha is "
            "dropped, as in torchvision, which leaves the colour beneath, often black. If the model was trained on a "
            "background, flatten them onto it.",
        )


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
        color = "RGB" if self.channels == 3 else "grey"
        return {
            "layout": "NCHW",
            "color": "BGR" if self.bgr else color,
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
        sizes = _of_readable(splits["train"], lambda image: ImageOps.exif_transpose(image).size)
        # Where none can be read, decoding reports them all.
        width, height = next(sizes, (1, 1))
    else:
        height, width = height_and_width(config.size)
    resize = None if config.size is None else config.resize
    mean, std = (tuple(values) * (channels // len(values)) for values in (mean, std))
    bgr = config.color == "bgr" and channels == 3
    return ImageFormat(width, height, channels, resize, config.crop, config.interpolation, mean, std, bgr)


def decode(examples: Examples, form: ImageFormat, sizes: np.ndarray, problems: ImageProblems) -> Iterator[np.ndarray]:
    """The pictures as 8-bit pixels (N, H, W, C), a chunk at a time. `sizes` gets each one's own width and height."""

    def decoded(start: int, pictures: list[Picture]) -> np.ndarray:
        pixels = np.empty((len(pictures), *form.shape), np.uint8)
        for row, picture in enumerate(pictures, start):
            try:
                with opened(picture) as image:
                    ImageOps.exif_transpose(image, in_place=True)
                    sizes[row], fitted = image.size, _conform(image, form)
                    pixels[row - start].data.cast("B")[:] = fitted.tobytes("raw", "BGR" if form.bgr else fitted.mode)
                    if _has_transparent_pixels(image):
                        problems.transparent.add(examples.locate(row))
            except UnreadableImageError as error:
                problems.unreadable.add(f"{examples.locate(row)}: {error}")
            except InputError as error:
                if not problems.unreadable:
                    raise InputError(f"{examples.locate(row)}: {error}") from None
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
def opened(picture: Picture) -> Iterator[Image.Image]:
    """Opens a picture. Errors in the block count as its own: Pillow finds most damage only when the pixels are used."""
    if picture is None:
        raise UnreadableImageError("the image is missing")
    try:
        if isinstance(picture, Image.Image):
            yield picture.copy()
        else:
            with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_FORMATS) as image:
                yield image
    except InputError:
        raise
    except UnidentifiedImageError:
        raise UnreadableImageError(f"this is not an image in any of {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise UnreadableImageError(f"the image cannot be read: {error}") from None


def _of_readable(examples: Examples, look: Callable[[Image.Image], Any]) -> Iterator[Any]:
    """What `look` finds in each picture that can be read. `decode` reports the others."""
    for picture in _pictures(examples):
        with suppress(UnreadableImageError), opened(picture) as image:
            yield look(image)


def _is_grey(examples: Examples) -> bool:
    return all(_of_readable(examples, lambda image: Image.getmodebase(image.mode) == "L"))


def _has_transparent_pixels(image: Image.Image) -> bool:
    return image.has_transparency_data and np.asarray(_eight_bit(image).convert("RGBA"))[..., 3].min() < 255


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
        raise UnreadableImageError("the image has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits")
    return Image.fromarray(np.rint(deep / 257).astype(np.uint8))
