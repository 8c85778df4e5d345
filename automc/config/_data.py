"""The config's `data` section."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, WithJsonSchema, model_validator

from automc.config._fields import (
    Bytes,
    Count,
    LocalPath,
    Number,
    OneOrMore,
    Positive,
    Reference,
    Section,
    SubkeyError,
    Text,
    Whole,
    expecting,
)
from automc.config._problems import validated

ImageSize = int | tuple[int, int]
"""The side of a square, or a height and a width."""


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


class ImageConfig(Section):
    """How an image becomes the model's input."""

    size: Annotated[Count | tuple[Count, Count], expecting("a whole number from 1, or [height, width]")] | None = None
    """The side of the model's square input, or `[height, width]`."""
    mean: Annotated[tuple[Number, ...], Field(min_length=1), OneOrMore] | None = None
    """Subtracted from pixels of 0 to 1: one value for each channel, or one for all."""
    std: Annotated[tuple[Positive, ...], Field(min_length=1), OneOrMore] | None = None
    """What they are then divided by. Give both or neither."""
    channels: Literal[1, 3] | None = None
    """1 for grey, 3 for colour."""
    resize: Literal["crop", "stretch", "letterbox"] = "crop"
    """How an image gets that shape. Detection and segmentation stretch by default."""
    crop: Annotated[Positive, Field(le=1)] = 1.0
    """The share of each side that is kept, about the centre."""
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    """Both are antialiased."""
    color: Literal["rgb", "bgr"] = "rgb"
    """The order of the model's channels."""

    @model_validator(mode="after")
    def _statistics_agree(self) -> Self:
        means, stds = len(self.mean or ()), len(self.std or ())
        if means != stds:
            raise ValueError(f"mean and std need equally many values, but have {means} and {stds}")
        if means > 1 and self.channels not in (None, means):
            raise ValueError(f"mean and std have {means} values, but channels is {self.channels}")
        return self

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Fills in the keys that the user did not write."""
        written = self.model_dump(exclude_unset=True, exclude_none=True)
        return validated(type(self), {**defaults, **written}, "data.image.")


_SYNONYMS = {"masks": "annotations", "labels": "annotations", "inputs": "images"}


class AnnotatedImages(Section):
    """Inputs and their targets in two places: images with their boxes or masks, or two NumPy files."""

    annotations: LocalPath
    images: LocalPath

    @model_validator(mode="before")
    @classmethod
    def _accept_synonyms(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            return written
        renamed = {_SYNONYMS.get(key, key): path for key, path in written.items()}
        return renamed if len(renamed) == len(written) else written


_SYNONYM_SCHEMA = {
    "type": "object",
    "propertyNames": {"enum": [*AnnotatedImages.model_fields, *_SYNONYMS]},
    "additionalProperties": {"type": "string"},
}
Files = Annotated[
    LocalPath | Annotated[AnnotatedImages, WithJsonSchema(_SYNONYM_SCHEMA)],
    expecting("a path on this machine, or {annotations: PATH, images: FOLDER}, {images, masks} or {inputs, labels}"),
]
Augmentation = Annotated[Literal["crop", "flip"] | Reference, expecting("crop, flip or file.py:transform")]


class DataConfig(Section):
    """The examples: files, or a `source` that returns datasets."""

    train: Files | None = None
    """A table, a glob of them, a folder, a NumPy file, YOLO's data.yaml, or a pair such as `{images, masks}`."""
    validation: Files | None = None
    """The same. By default, a seeded share of `train` is held out."""
    test: Files | None = None
    """The same. It scores the front once the choice is made."""
    label: Annotated[tuple[Text, ...], Field(min_length=1), OneOrMore] = ("label",)
    """The label column; a list or a pattern for several; or `none`."""
    features: Annotated[tuple[Text, ...], OneOrMore] = ()
    """The columns that are the input, by name or pattern. By default, every other column."""
    text: Annotated[tuple[Text, ...], Field(max_length=2), OneOrMore] = ()
    """Instead of `features`: a column of text, or two for pairs."""
    tokenizer: Text | None = None
    """For a model of your own: a hub name, a folder or a `tokenizer.json`."""
    max_length: Annotated[Whole, Field(ge=4)] | None = None
    """Longer texts are cut to this many tokens. By default a sentence encoder's limit, or the tokenizer's up to 512."""
    group: Text | None = None
    """A column whose rows stay together in the default split."""
    classes: (
        Annotated[tuple[Annotated[Whole | str, expecting("a whole number or text")], ...], Field(min_length=2)] | None
    ) = None
    """The labels, in the order of the model's outputs."""
    ignore_index: Whole | None = None
    """The value of a mask's pixels that do not count. By default 255, unless the masks hold only 0 and 255."""
    image: ImageConfig = ImageConfig()
    augment: Annotated[tuple[Augmentation, ...], OneOrMore] = ()
    """Any of `crop`, `flip`, and code that transforms one image."""
    source: Reference | None = None
    """Instead of files: code that returns `{"train": ..., "validation": ..., "test": ...}`."""
    memory: Bytes | None = None
    """Larger data is streamed from disk. By default, a quarter of the available memory."""

    @property
    def unlabelled(self) -> bool:
        return self.label == ("none",)

    def files(self) -> dict[str, str | AnnotatedImages]:
        """The paths of the splits that are set, by name."""
        written = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: paths for name, paths in written.items() if paths}

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.text and self.features:
            raise SubkeyError("text", "stands instead of data.features; give one kind")
        if self.group and self.validation:
            raise SubkeyError("group", "steers the default split, and there is none beside data.validation")
        if self.source and (self.train or self.validation or self.test):
            raise SubkeyError("source", "stands instead of data.train, data.validation and data.test; give one kind")
        for label, count in Counter(self.classes or ()).items():
            if count > 1:
                raise SubkeyError("classes", f"{label!r} is listed {count} times")
        return self
