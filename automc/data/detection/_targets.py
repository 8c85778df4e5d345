"""The target format of detection: each image's boxes, which move with it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from automc.config import DataConfig
from automc.core import InputError
from automc.data._examples import Annotation, Category, Examples
from automc.data._targets import TargetFormat, no_labels
from automc.data.detection._boxes import PADDING, mirror, shift
from automc.data.detection._categories import Labels, number_categories
from automc.data.detection._files import read_annotated
from automc.data.detection._python import read_python_boxes
from automc.data.encode._images import ImageFormat
from automc.data.encode._inputs import EncodedData, InputSettings, encode_images, uncropped


@dataclass(frozen=True)
class BoxTargets(TargetFormat):
    """Each image's boxes, in the layout that `_boxes.py` describes."""

    outputs: int | None = None
    """The model's number of classes, where its label 0 is the background, as in torchvision."""
    model_classes: tuple[str, ...] = ()
    """The model's own names for its labels. They stand for `data.classes` where they cover the data's categories."""
    description = "annotations"

    def read_files(self, config: DataConfig) -> dict[str, Examples]:
        return read_annotated(config)

    def read_python(self, source: Any, name: str, config: DataConfig) -> Examples:
        return read_python_boxes(source, name, config.unlabelled)

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        for name, found in examples.items():
            if found.annotations and not any(each.boxes for each in found.annotations):
                raise InputError(f"The {name} data has no boxes")
        listed = settings.config.classes
        if not listed and _used_names(examples) <= set(self.model_classes):
            listed = self.model_classes
        labels, classes = number_categories(examples, listed, self.outputs)
        image = settings.config.image.with_defaults(uncropped(settings.image_defaults))
        if image.resize == "crop" or image.crop != 1:
            raise InputError(
                "data.image: cropping would cut objects off. For detection, resize is stretch or letterbox"
            )

        def targets_of(name: str, sizes: np.ndarray, form: ImageFormat) -> np.ndarray:
            annotations = examples[name].annotations
            return _boxes(annotations, labels, sizes, form) if annotations else no_labels(examples)[name]

        encoded = encode_images(examples, image, settings.memory, targets_of)
        renamed = [] if listed else _renamed(classes, self.model_classes)
        return replace(encoded, classes=classes, warnings=(*encoded.warnings, *_empty_boxes(examples), *renamed))

    def shifted(self, labels: np.ndarray, right: np.ndarray, down: np.ndarray, height: int, width: int) -> np.ndarray:
        return shift(labels, right / width, down / height)

    def mirrored(self, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        labels[rows] = mirror(labels[rows])
        return labels


def _boxes(annotations: Sequence[Annotation], labels: Labels, sizes: np.ndarray, form: ImageFormat) -> np.ndarray:
    """Each image's boxes in the resized image, padded to one count. `sizes` holds each image's own width and height."""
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
        if annotation.normalized:
            scale *= [width, height] * 2
        offset = np.array([left / form.width, top / form.height] * 2)
        for row, box in zip(rows, annotation.boxes, strict=False):
            row[:] = *(box.corners * scale + offset), labels[box.category], box.flag
    return targets


def _used_names(splits: Mapping[str, Examples]) -> set[str]:
    """The names of the categories that have boxes. Roboflow's COCO files also declare one for the data set itself."""
    boxes = (box for found in splits.values() for each in found.annotations or () for box in each.boxes)
    return {box.category.name for box in boxes if isinstance(box.category, Category)}


def _renamed(classes: Sequence[int | str], model_classes: Sequence[str]) -> list[str]:
    """A warning, if the data and the model both name their classes, and differently."""
    for label, (ours, theirs) in enumerate(zip(classes, model_classes, strict=False)):
        if str(ours).casefold() not in (str(label), theirs.casefold()):
            return [
                f"The data's classes are matched with the model's by their order, so {ours!r} is taken for {theirs!r}. "
                "If that is wrong, list the data's in the model's order, in data.classes."
            ]
    return []


def _empty_boxes(splits: Mapping[str, Examples]) -> list[str]:
    """A warning about boxes without area, if there are any."""
    places = [
        annotation.where
        for examples in splits.values()
        for annotation in examples.annotations or ()
        for (x1, y1, x2, y2), *_ in annotation.boxes
        if x1 == x2 or y1 == y2
    ]
    if not places:
        return []
    return [f"No detection can match a box without area. The data has {len(places)}, the first in {places[0]}."]
