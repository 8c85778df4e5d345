"""Turns annotations into a split's array of boxes."""

from collections.abc import Mapping, Sequence

import numpy as np

from automc.core import InputError
from automc.data._boxes import PADDING, Annotation
from automc.data._categories import Labels
from automc.data._examples import Examples
from automc.data._images import ImageFormat


def box_targets(annotations: Sequence[Annotation], labels: Labels, sizes: np.ndarray, form: ImageFormat) -> np.ndarray:
    """`sizes` holds each image's own width and height."""
    targets = np.tile(PADDING, (len(annotations), max(len(each.boxes) for each in annotations), 1))
    for rows, annotation, (width, height) in zip(targets, annotations, sizes.tolist(), strict=True):
        if annotation.size not in (None, (width, height)):
            declared = "×".join(map(str, annotation.size or ()))
            turned = ", once its EXIF rotation is applied" if annotation.size == (height, width) else ""
            raise InputError(
                f"{annotation.where} declares {declared} pixels, but the image is {width}×{height}{turned}"
            )
        left, top, wide, high = form.placement(width, height)
        scale = np.array([wide / width / form.width, high / height / form.height] * 2)
        offset = np.array([left / form.width, top / form.height] * 2)
        for row, box in zip(rows, annotation.boxes, strict=False):
            row[:] = *(box.corners * scale + offset), labels[box.category], box.flag
    return targets


def empty_boxes(splits: Mapping[str, Examples]) -> list[str]:
    """A warning, if there are any."""
    places = [
        annotation.where
        for examples in splits.values()
        for annotation in examples.annotations or ()
        for (x1, y1, x2, y2), *_ in annotation.boxes
        if x1 == x2 or y1 == y2
    ]
    return (
        [f"No detection can match a box without area. The data has {len(places)}, the first in {places[0]}."]
        if places
        else []
    )
