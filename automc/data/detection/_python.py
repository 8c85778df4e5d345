"""Detection data from Python, in the form that torchvision's detectors train on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image

from automc.core import InputError
from automc.data._examples import Annotation, Box, Examples
from automc.data.detection._boxes import CROWD, PLAIN, checked_corners
from automc.data.readers._loaders import items, unpack
from automc.data.storage._store import require_memory


def read_python_boxes(source: Any, name: str, unlabelled: bool) -> Examples:
    """Pairs of an image and {"boxes", "labels"}. A loader's `collate_fn` only groups them, and is set aside."""

    def locate(row: int) -> str:
        return f"The {name} data, row {row}"

    pictures: list[Image.Image] = []
    annotations = []
    size = 0
    try:
        for item in items(source):
            image, target = unpack(item)
            picture = _picture(image)
            if target is not None and not unlabelled:
                annotations.append(Annotation(locate(len(pictures)), _boxes(target)))
            if annotations and len(annotations) <= len(pictures):
                raise InputError("some images have targets, and some have none")
            pictures.append(picture)
            size += 4 * picture.width * picture.height
            require_memory(size // 2, "Use fewer or smaller images, or give them as files.")
    except InputError as error:
        raise InputError(f"{locate(len(pictures))}: {error}") from None
    except Exception as error:
        raise InputError(f"{locate(len(pictures))} failed: {type(error).__name__}: {error}") from error
    return Examples(len(pictures), {}, locate, lambda: iter(pictures), annotations=annotations or None)


def _picture(image: Any) -> Image.Image:
    if isinstance(image, Image.Image):
        return image
    if not isinstance(image, torch.Tensor) or image.ndim != 3 or len(image) not in (1, 3):
        raise InputError("an image must be a PIL image, or a tensor of 1 or 3 channels × height × width")
    if image.dtype != torch.uint8:
        image = (image.float() * 255).round()
        if not 0 <= image.min() <= image.max() <= 255:
            raise InputError("an image must be uint8, or lie in 0 to 1. Leave normalizing to data.image.mean and std")
    return Image.fromarray(np.array(image.byte().permute(1, 2, 0).squeeze(2).numpy(force=True)))


def _boxes(target: Any) -> list[Box]:
    if not isinstance(target, Mapping) or not {"boxes", "labels"} <= target.keys():
        raise InputError("a target must be a dict with 'boxes' and 'labels'")
    if (form := getattr(target["boxes"], "format", None)) and form.name != "XYXY":
        raise InputError(f"the boxes must be XYXY, not {form.name}")
    corners, labels = (torch.as_tensor(target[key]).tolist() for key in ("boxes", "labels"))
    crowds = torch.as_tensor(target.get("iscrowd", [0] * len(labels))).tolist()
    if not len(corners) == len(labels) == len(crowds) or any(isinstance(each, list) or each % 1 for each in labels):
        raise InputError("each box needs one whole number in 'labels', and in 'iscrowd' if that is given")
    return [
        Box(checked_corners(box, f"box {at}"), int(label), CROWD if crowd else PLAIN)
        for at, (box, label, crowd) in enumerate(zip(corners, labels, crowds, strict=True))
    ]
