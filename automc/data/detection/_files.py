"""Finds the reader for each split of a detection task's files."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

from automc.config import AnnotatedImages, DataConfig
from automc.core import InputError
from automc.data._examples import Examples
from automc.data.detection._coco import read_coco
from automc.data.detection._voc import read_voc
from automc.data.readers._folder import read_folder

_LISTS = {"train": "train.txt", "validation": "val.txt", "test": "test.txt"}


def read_annotated(config: DataConfig) -> dict[str, Examples]:
    if config.features or config.text or config.group:
        raise InputError("data.features, data.text and data.group name columns, which detection data does not have")
    written = {name: files for name in _LISTS if (files := getattr(config, name))}
    try:
        splits = {name: _read(files, name) for name, files in written.items()}
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None
    for first, second in combinations(written, 2):
        if _is_whole_voc(written[first]) and written[first] == written[second]:
            raise InputError(
                f"data.{first} and data.{second} would hold the same images. "
                f"List each one's in ImageSets/Main/{_LISTS[first]} and {_LISTS[second]}, or leave data.{second} out"
            )
    return {name: replace(found, annotations=None) if config.unlabelled else found for name, found in splits.items()}


def _read(files: str | AnnotatedImages, name: str) -> Examples:
    if isinstance(files, AnnotatedImages):
        annotations, images = Path(files.annotations), Path(files.images)
        if not images.is_dir():
            raise InputError(f"data.{name}.images: there is no folder {images}")
        return (read_voc if annotations.is_dir() else read_coco)(annotations, images)
    path = Path(files)
    if not path.exists():
        raise InputError(f"data.{name}: there is no {path}")
    if _is_voc(path):
        listed = path / "ImageSets/Main" / _LISTS[name] if _has_lists(path) else None
        return read_voc(path / "Annotations", path / "JPEGImages", listed)
    if path.is_dir():
        if _holds_xml(path):
            return read_voc(path, path)
        return read_folder(path, unlabelled=True, may_lack_labels=True)
    if path.suffix.lower() == ".txt" and (root := next(filter(_is_voc, path.absolute().parents), None)):
        return read_voc(root / "Annotations", root / "JPEGImages", path)
    raise InputError(
        f"data.{name}: detection takes {{annotations: FILE.json, images: FOLDER}}, a Pascal VOC folder, "
        f"a list file inside one, or a folder of images, and {path} is none of them"
    )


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
