"""The target format of semantic segmentation: a mask for each image, with a class for each pixel."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from automc.config import AnnotatedImages, DataConfig
from automc.core import CustomTask, InputError
from automc.data._augment import translate
from automc.data._examples import Examples
from automc.data._nests import objects
from automc.data._targets import TargetFormat, no_labels
from automc.data.encode._images import ImageFormat, ImageProblems, UnreadableImageError, opened
from automc.data.encode._inputs import EncodedData, InputSettings, encode_images, encode_inputs, uncropped
from automc.data.encode._labels import some
from automc.data.readers._folder import images_in, naming_unreadable_files, printable
from automc.data.readers._layouts import IMAGE_FOLDERS, MASK_FOLDERS, VOC_LISTS, subfolder
from automc.data.readers._python import read_python
from automc.data.readers._table import opened_as_text
from automc.data.storage._store import require_memory

IGNORED = -1
"""The label of a pixel that counts in no loss and no score."""

_WHITE = 255
_BOTH_WAYS = {frozenset({1}), frozenset({_WHITE})}
_VALUES = 2**15
_MASK_SUFFIX = re.compile(r"[_.-](mask|label|seg|segmentation|gt)$", re.IGNORECASE)
_LAST_WORD = re.compile(r"[_.-][a-z][a-z0-9]*$", re.IGNORECASE)


class MaskTargets(TargetFormat):
    """Integers of N × H × W, at the size of the model's input: each pixel's output index, or `IGNORED`."""

    description = "a folder with images/ and masks/, {images: FOLDER, masks: FOLDER}, or pairs of (image, mask)"

    def read_files(self, config: DataConfig) -> dict[str, Examples]:
        if config.features or config.text or config.group:
            raise InputError("data.features, data.text and data.group name columns, which masks do not have")
        with naming_unreadable_files():
            return {name: _read(files, name, config.unlabelled) for name, files in config.files().items()}

    def read_python(self, source: Any, name: str, config: DataConfig) -> Examples:
        return read_python(source, name, config.unlabelled, CustomTask())

    def encode(self, examples: Mapping[str, Examples], settings: InputSettings) -> EncodedData:
        config, problems = settings.config, ImageProblems()
        if all(found.pictures for found in examples.values()):
            image = config.image.with_defaults(uncropped(settings.image_defaults))
            if image.resize == "crop" or image.crop != 1:
                raise InputError("data.image: for segmentation, resize is stretch or letterbox, and there is no crop")

            def targets_of(name: str, sizes: np.ndarray, form: ImageFormat) -> np.ndarray:
                if not examples[name].labelled:
                    return no_labels(examples)[name]
                return _resized_masks(examples[name], sizes, form, problems)

            encoded = encode_images(examples, image, settings.memory, targets_of)
            problems.refuse_unreadable()
        else:
            masks = {name: _tensor_masks(found) for name, found in examples.items() if found.labelled}
            encoded = encode_inputs(examples, no_labels(examples) | masks, settings)

        labelled = {name: split for name, split in encoded.splits.items() if split.labelled}
        held = [set(np.unique(mask).tolist()) - {IGNORED} for split in labelled.values() for mask in split.labels]
        table = _label_table(set().union(*held), config)
        splits = {name: replace(split, labels=table[split.labels]) for name, split in labelled.items()}
        warnings = encoded.warnings + _mixed_foregrounds(held, config)
        return replace(encoded, splits=encoded.splits | splits, classes=config.classes or (), warnings=warnings)

    def shifted(self, labels: np.ndarray, right: np.ndarray, down: np.ndarray, height: int, width: int) -> np.ndarray:
        return translate(labels[..., None], right, down, IGNORED)[..., 0]

    def mirrored(self, labels: np.ndarray, rows: np.ndarray) -> np.ndarray:
        labels[rows] = labels[rows, :, ::-1]
        return labels


def _read(files: str | AnnotatedImages, name: str, unlabelled: bool) -> Examples:
    if isinstance(files, AnnotatedImages):
        return _paired(Path(files.images), Path(files.annotations), unlabelled)
    root = Path(files)
    if not root.is_dir():
        raise InputError(f"data.{name}: segmentation takes {MaskTargets.description}, and {root} is no folder")
    images, masks = subfolder(root, IMAGE_FOLDERS), subfolder(root, MASK_FOLDERS)
    if images is None:
        # Without this, masks beside their images would be read as more images.
        images, masks = root, root if any(_MASK_SUFFIX.search(path.stem) for path in images_in(root)) else None
    listed = root / "ImageSets/Segmentation" / VOC_LISTS[name]
    stems = None
    if listed.parent.is_dir():
        with opened_as_text(listed) as file:
            stems = set(file.read().split())
    return _paired(images, masks, unlabelled, stems)


def _paired(images: Path, masks: Path | None, unlabelled: bool, stems: set[str] | None = None) -> Examples:
    """Each image, or each whose name is in `stems`, with the mask of its name. The two may share a folder."""
    paths = [path for path in images_in(images) if stems is None or path.stem in stems]
    mask_paths = list(images_in(masks)) if masks and not unlabelled else []
    if masks == images:
        paths = [path for path in paths if not _MASK_SUFFIX.search(path.stem)]
        mask_paths = [path for path in mask_paths if _MASK_SUFFIX.search(path.stem)]
    if missing := (stems or set()) - {path.stem for path in paths}:
        raise InputError(f"{images} lacks {len(missing)} of the listed images: {some(sorted(missing))}")
    examples = Examples(len(paths), {}, lambda row: printable(paths[row]), lambda: iter(paths))
    if masks is None or unlabelled:
        return examples
    names, mask_names = _names(paths, images), _names(mask_paths, masks)
    found = _matches(names, mask_names)
    if unpaired := [name for name, places in zip(names, found, strict=True) if len(places) != 1]:
        raise InputError(
            f"Each image needs one mask of its name in {masks}, which holds {some(mask_names[:2]) or 'no images'}"
            f"{', ...' if mask_names[2:] else ''}. {len(unpaired)} do not: {some(unpaired)}"
        )
    return replace(examples, targets=objects([mask_paths[place] for (place,) in found]))


def _names(paths: list[Path], folder: Path) -> list[str]:
    return [str(path.relative_to(folder).with_suffix("")) for path in paths]


def _matches(names: list[str], mask_names: list[str]) -> list[list[int]]:
    """For each image, the places of the masks that have its name, by the strictest comparison that finds any."""
    comparisons = (
        (names, mask_names),
        (names, [_MASK_SUFFIX.sub("", name) for name in mask_names]),
        (_without_common_ending(names), _without_common_ending(mask_names)),
    )
    found: list[list[int]] = [[] for _ in names]
    for keys, mask_keys in comparisons:
        places = defaultdict(list)
        for place, key in enumerate(mask_keys):
            places[key].append(place)
        found = [earlier or places[key] for earlier, key in zip(found, keys, strict=True)]
    return found


def _without_common_ending(names: list[str]) -> list[str]:
    """Drops the last words, where all names share them, such as Cityscapes' `_leftImg8bit`."""
    while len(endings := {found and found[0] for found in map(_LAST_WORD.search, names)}) == 1 and all(endings):
        names = [_LAST_WORD.sub("", name) for name in names]
    return names


def _resized_masks(examples: Examples, sizes: np.ndarray, form: ImageFormat, problems: ImageProblems) -> np.ndarray:
    """Each mask's values, placed as its image is. The border of a letterbox is ignored."""
    require_memory(2 * examples.count * form.height * form.width, "That is for the masks. Lower data.image.size.")
    masks = np.full((examples.count, form.height, form.width), IGNORED, np.int16)
    for row, (mask, (width, height)) in enumerate(zip(_each_mask(examples), sizes.tolist(), strict=True)):
        where = printable(mask) if isinstance(mask, Path) else examples.locate(row)
        try:
            values = _values(mask, height, width)
        except UnreadableImageError as error:
            problems.unreadable.add(f"{where}: {error}")
            continue
        left, top, wide, high = form.placement(width, height)
        resized = Image.fromarray(values.astype(np.int32)).resize((wide, high), Image.Resampling.NEAREST)
        masks[row, top : top + high, left : left + wide] = np.asarray(resized)
    return masks


def _tensor_masks(examples: Examples) -> np.ndarray:
    if getattr(examples.arrays, "ndim", None) != 4:
        raise InputError("Segmentation needs each input to be one image: a tensor of channels × height × width")
    masks = np.empty(examples.arrays.shape[:3], np.int16)
    for row, mask in enumerate(_each_mask(examples)):
        try:
            masks[row] = _values(mask, *masks.shape[1:])
        except UnreadableImageError as error:
            raise InputError(f"{examples.locate(row)}: {error}") from None
    return masks


def _each_mask(examples: Examples) -> np.ndarray:
    if not isinstance(examples.targets, np.ndarray):
        raise InputError(f"{examples.locate(0)}: the target must be one mask, not a {type(examples.targets).__name__}")
    return examples.targets


def _values(mask: Any, height: int, width: int) -> np.ndarray:
    """A mask's whole numbers. Those below 0, such as PyTorch's -100, become `IGNORED`."""
    if isinstance(mask, Path | Image.Image):
        with opened(mask) as image:
            if image.format == "JPEG":
                raise UnreadableImageError("JPEG alters a mask's values. Save it as PNG")
            # Of a palette image, these are the indices.
            values = np.asarray(ImageOps.exif_transpose(image))
            if image.mode in ("LA", "RGBA"):
                values = values[..., :-1]
    else:
        values = np.asarray(mask)
    if values.shape == (1, height, width):
        values = values[0]
    if values.shape in ((height, width, 1), (height, width, 3)):
        if (values != values[..., :1]).any():
            raise UnreadableImageError("the mask is in colour. Save each pixel's class as a grey or a palette index")
        values = values[..., 0]
    if values.shape != (height, width):
        raise UnreadableImageError(f"the mask has the shape {values.shape}, but its image has {(height, width)}")
    if values.dtype.kind not in "biuf" or not (values.max() < _VALUES and (values % 1 == 0).all()):
        raise UnreadableImageError(f"a mask must hold whole numbers below {_VALUES}. ToTensor divides them by 255")
    return np.maximum(values.astype(np.int32), IGNORED)


def _mixed_foregrounds(held: list[set[int]], config: DataConfig) -> tuple[str, ...]:
    """A warning, if 255 seems to mean in some masks what 1 does in the others. `held` has each mask's values."""
    if config.ignore_index is not None or {frozenset(values - {0}) for values in held if values - {0}} != _BOTH_WAYS:
        return ()
    return (
        "Some masks hold 1 and others 255, and none holds both. Pixels of 255 are ignored. "
        "If they are the foreground too, save all the masks alike.",
    )


def _label_table(values: set[int], config: DataConfig) -> np.ndarray:
    """The label of each value in the masks, by index. The last entry is that of `IGNORED`."""
    ignored = _WHITE if config.ignore_index is None else config.ignore_index
    if config.classes and all(isinstance(each, int) for each in config.classes):
        labels = {int(value): label for label, value in enumerate(config.classes)}
        if config.ignore_index is not None:
            labels.pop(ignored, None)
    elif config.ignore_index is None and _WHITE in values and values <= {0, _WHITE}:
        labels = {0: 0, _WHITE: 1}
    else:
        labels = {value: value for value in values - {ignored} if not config.classes or value < len(config.classes)}
    if unknown := sorted(values - labels.keys() - {ignored}):
        raise InputError(
            f"The masks hold the values {some(unknown)}, which are not in data.classes or data.ignore_index"
        )
    if values and values.isdisjoint(labels):
        raise InputError(f"Every pixel of the masks is {ignored}, which is ignored. Set data.ignore_index")
    table = np.full(_VALUES + 1, IGNORED, np.int8 if max(labels.values(), default=0) < 2**7 else np.int16)
    for value in values & labels.keys():
        table[value] = labels[value]
    return table
