"""Finds the reader for each split of a detection task's files."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

from automc.config import AnnotatedImages, DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data.detection._coco import read_coco
from automc.data.detection._voc import read_voc
from automc.data.detection._yolo import class_names, label_file, listed_images, read_data_yaml, read_yolo
from automc.data.readers._folder import naming_unreadable_files
from automc.data.readers._layouts import VOC_LISTS


def read_annotated(config: DataConfig) -> dict[str, Examples]:
    if config.features or config.text or config.group:
        raise InputError("data.features, data.text and data.group name columns, which detection data does not have")
    written = config.files()
    with naming_unreadable_files():
        splits = {name: _read(files, name, config) for name, files in written.items()}
        if _is_data_yaml(config.train):
            splits |= _other_splits(Path(str(config.train)), config)
    for first, second in combinations(written, 2):
        if _is_whole_voc(written[first]) and written[first] == written[second]:
            raise InputError(
                f"data.{first} and data.{second} would hold the same images. "
                f"List them in ImageSets/Main/{VOC_LISTS[first]} and {VOC_LISTS[second]}, or leave data.{second} out"
            )
    # Where YOLO's classes have no names, a split knows only the numbers up to its own highest.
    if all(category.name == str(category.id) for found in splits.values() for category in found.categories):
        longest = max((found.categories for found in splits.values()), key=len)
        if all(found.categories == longest[: len(found.categories)] for found in splits.values()):
            splits = {name: replace(found, categories=longest) for name, found in splits.items()}
    return {name: replace(found, annotations=None) if config.unlabelled else found for name, found in splits.items()}


def _other_splits(path: Path, config: DataConfig) -> dict[str, Examples]:
    """The splits that a data.yaml lists and the config leaves out, unless they repeat another or have no labels.

    Many list a test set that does not come with the data.
    """
    dataset, splits, seen = read_data_yaml(path), {}, []
    for name, entries in dataset.entries.items():
        is_absent = name == "test" and not any(map(dataset.locate, entries))
        if name not in config.files() and entries not in seen and not is_absent:
            found = dataset.read(name)
            if found.labelled or config.unlabelled or name == "validation":
                splits[name] = found
        seen.append(entries)
    return splits


def _read(files: str | AnnotatedImages, name: str, config: DataConfig) -> Examples:
    if isinstance(files, AnnotatedImages):
        annotations, images = Path(files.annotations), Path(files.images)
        if not images.is_dir():
            raise InputError(f"data.{name}.images: there is no folder {images}")
        if not annotations.is_dir():
            return read_coco(annotations, images)
        if _holds_xml(annotations) or not any(annotations.rglob("*.txt")):
            return read_voc(annotations, images)
        paths = listed_images(images)
        labels = [annotations / path.relative_to(images).with_suffix(".txt") for path in paths]
        return read_yolo(paths, labels, _yolo_names(config, annotations, annotations.parent))
    path = Path(files)
    if not path.exists():
        raise InputError(f"data.{name}: there is no {path}")
    if _is_data_yaml(files):
        return read_data_yaml(path).read(name)
    if _is_voc(path):
        listed = path / "ImageSets/Main" / VOC_LISTS[name] if _has_lists(path) else None
        return read_voc(path / "Annotations", path / "JPEGImages", listed)
    if path.is_dir() and _holds_xml(path):
        return read_voc(path, path)
    is_list = path.suffix.lower() == ".txt"
    if is_list and (root := next(filter(_is_voc, path.absolute().parents), None)):
        return read_voc(root / "Annotations", root / "JPEGImages", path)
    if not (path.is_dir() or is_list):
        raise InputError(
            f"data.{name}: detection takes {{annotations: FILE.json, images: FOLDER}}, a Pascal VOC folder, YOLO's "
            f"data.yaml, a file that lists images, or a folder of them, and {path} is none of these"
        )
    if (path / "data.yaml").is_file():
        raise InputError(f"data.{name}: {path} holds YOLO's splits. Name its data.yaml")
    paths = listed_images(path)
    labels = list(map(label_file, paths))
    return read_yolo(paths, labels, _yolo_names(config, path, *(each.parent for each in labels[:1])))


def _yolo_names(config: DataConfig, *folders: Path) -> tuple[str, ...]:
    """The class names of YOLO data.

    `data.classes` names the numbers in the label files, unless it lists those numbers, or the data has names.
    """
    listed = tuple(name for name in config.classes or () if isinstance(name, str))
    return class_names(*folders) or listed


def _is_data_yaml(files: str | AnnotatedImages | None) -> bool:
    return isinstance(files, str) and Path(files).suffix.lower() in (".yaml", ".yml")


def _is_voc(path: Path) -> bool:
    return (path / "Annotations").is_dir() and (path / "JPEGImages").is_dir()


def _holds_xml(folder: Path) -> bool:
    return any(folder.glob("*.[xX][mM][lL]"))


def _has_lists(root: Path) -> bool:
    return any((root / "ImageSets/Main").glob("*.txt"))


def _is_whole_voc(files: str | AnnotatedImages) -> bool:
    if not isinstance(files, str):
        return False
    return not _has_lists(Path(files)) if _is_voc(Path(files)) else _holds_xml(Path(files))
