"""YOLO's layout: a text file of boxes for each image, and a data.yaml that lists the splits and names the classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from automc.config import parse_yaml
from automc.core import InputError
from automc.data._examples import Annotation, Box, Category, Examples
from automc.data.detection._boxes import PLAIN, checked_corners
from automc.data.readers._folder import images_in, printable
from automc.data.readers._table import opened_as_text

_KEYS = {"train": ("train",), "validation": ("val", "validation", "valid"), "test": ("test",)}
_MOST_CLASSES = 100_000
# Tools round coordinates a little beyond the image.
_SLACK = 0.01


@dataclass(frozen=True)
class YoloDataset:
    """What a data.yaml says."""

    path: Path
    root: Path
    entries: dict[str, list[str]]
    """Each split's folders, or files that list images."""
    names: tuple[str, ...]
    has_keypoints: bool

    def read(self, split: str) -> Examples:
        if split not in self.entries:
            raise InputError(f"data.{split}: {self.path} has no `{_KEYS[split][0]}`")
        images = []
        for entry in self.entries[split]:
            if (place := self.locate(entry)) is None:
                raise InputError(f"{self.path}: there is no {self.root / entry}. Set its `path` to the data's folder")
            images += listed_images(place)
        return read_yolo(images, list(map(label_file, images)), self.names, self.has_keypoints)

    def locate(self, entry: str) -> Path | None:
        # Roboflow writes `../train/images` for a folder that lies beside the file.
        places = (self.root / entry, self.path.parent / entry, self.path.parent / entry.removeprefix("../"))
        return next(filter(Path.exists, places), None)


def read_data_yaml(path: Path) -> YoloDataset:
    """Reads YOLO's data.yaml. Its `download` script is never run."""
    with opened_as_text(path) as file:
        document = parse_yaml(file.read(), path)
    if not isinstance(document, dict) or not document.get("train"):
        raise InputError(f"{path} is not YOLO's data.yaml: it has no `train`")
    entries = {}
    for split, keys in _KEYS.items():
        if value := next(filter(None, map(document.get, keys)), None):
            entries[split] = [str(each).replace("\\", "/") for each in (value if isinstance(value, list) else [value])]
    root = path.parent / str(document.get("path") or "")
    return YoloDataset(path, root, entries, _names(document.get("names") or [], path), "kpt_shape" in document)


def _names(names: Any, path: Path) -> tuple[str, ...]:
    if isinstance(names, dict):
        by_text = {str(key): name for key, name in names.items()}
        names = [by_text.get(str(label)) for label in range(len(names))]
    if not isinstance(names, list) or None in names or len(set(map(str, names))) < len(names):
        raise InputError(f"{path}: `names` must give each class, from 0 on, a name of its own")
    return tuple(map(str, names))


def listed_images(path: Path) -> list[Path]:
    """The images in a folder, or those that a text file lists."""
    if path.is_dir():
        return list(images_in(path))
    with opened_as_text(path) as file:
        names = {line: text.strip().replace("\\", "/") for line, text in enumerate(file, 1) if text.strip()}
    return [_listed_image(name, path, line) for line, name in names.items()]


def _listed_image(name: str, listed: Path, line: int) -> Path:
    # Darknet and CVAT write `data/images/a.jpg` for an `images` that lies beside the list.
    places = (listed.parent / name, listed.parent / name.removeprefix("data/"))
    if image := next(filter(Path.is_file, places), None):
        return image
    raise InputError(f"{listed}, line {line}: there is no file {places[0]}")


def label_file(image: Path) -> Path:
    """An image's label file: in the same place below `labels` as the image is below `images`, or else beside it."""
    beside, parts = image.with_suffix(".txt"), image.parts
    if "images" not in parts:
        return beside
    at = len(parts) - 1 - parts[::-1].index("images")
    labels = Path(*parts[:at], "labels")
    return labels.joinpath(*beside.parts[at + 1 :]) if labels.is_dir() else beside


def class_names(*folders: Path) -> tuple[str, ...]:
    """The class names in the first classes.txt of these folders, which labelling tools write."""
    for folder in folders:
        if (path := folder / "classes.txt").is_file():
            with opened_as_text(path) as file:
                return _names([line.strip() for line in file if line.strip()], path)
    return ()


def read_yolo(
    images: Sequence[Path], labels: Sequence[Path], names: Sequence[str], has_keypoints: bool = False
) -> Examples:
    """Reads YOLO's label files.

    An image without one has no objects. Without `names`, a class is named by its number.
    """
    annotations, has_labels = [], False
    for path in labels:
        boxes = []
        if path.is_file():
            has_labels = True
            with opened_as_text(path) as file:
                rows = [(line, text.split()) for line, text in enumerate(file, 1) if text.strip()]
            boxes = [_box(words, names, has_keypoints, f"{path}, line {line}") for line, words in rows]
        annotations.append(Annotation(printable(path), boxes, normalized=True))
    used = (box.category.id or 0 for each in annotations for box in each.boxes if isinstance(box.category, Category))
    categories = tuple(_category(label, names) for label in range(len(names) or max(used, default=-1) + 1))
    return Examples(
        len(images),
        {},
        lambda row: printable(images[row]),
        lambda: iter(images),
        annotations=annotations if has_labels else None,
        categories=categories,
    )


def _category(label: int, names: Sequence[str]) -> Category:
    return Category(label, names[label] if names else str(label))


def _box(words: list[str], names: Sequence[str], has_keypoints: bool, where: str) -> Box:
    """Parses a label's line: a class, then a centre with a width and a height, or the points of a polygon."""
    try:
        label, *values = map(float, words[:5] if has_keypoints else words)
    except ValueError:
        raise InputError(f"{where}: expected numbers, as in `0 0.5 0.5 0.2 0.1`, not {' '.join(words)!r:.60}") from None
    count = len(names) or _MOST_CLASSES
    if not (label.is_integer() and 0 <= label < count):
        raise InputError(f"{where}: the class must be a whole number from 0 to {count - 1}, not {words[0]:.20}")
    if len(values) < 4 or len(values) % 2:
        raise InputError(
            f"{where}: expected a class and then x, y, width, height, or a polygon, not {len(words)} values"
        )
    if not all(-_SLACK <= value <= 1 + _SLACK for value in values):
        raise InputError(f"{where}: coordinates must be fractions of the image, from 0 to 1")
    if len(values) == 4:
        x, y, width, height = values
        corners = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    else:
        corners = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
    return Box(checked_corners(corners, where), _category(int(label), names), PLAIN)
