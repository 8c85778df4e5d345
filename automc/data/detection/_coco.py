"""COCO JSON: one file that lists images, categories and boxes."""

import json
from pathlib import Path
from typing import Any

from automc.core import InputError
from automc.data._examples import Annotation, Box, Category, Examples
from automc.data.detection._boxes import CROWD, PLAIN, checked_corners
from automc.data.readers._table import opened_as_text
from automc.data.storage._store import require_memory

# As Python objects, JSON takes about this many times the room that its text does.
_GROWTH = 3


def read_coco(path: Path, folder: Path) -> Examples:
    """Every image that the file lists, with boxes or without."""
    with opened_as_text(path) as file:
        require_memory(_GROWTH * path.stat().st_size, f"Keep fewer annotations in {path}.")
        try:
            document = json.loads(file.read())
        except (json.JSONDecodeError, RecursionError) as error:
            raise InputError(f"{path} is not JSON: {error}") from None
    images = _by_id(document, "images", ("file_name",), path)
    named = _by_id(document, "categories", ("name",), path)
    categories = {key: Category(key, str(each["name"]).strip()) for key, each in sorted(named.items())}
    annotations = {key: Annotation(f"{path}, image {key}", [], _size(each, path)) for key, each in images.items()}
    for at, each in enumerate(_records(document, "annotations", ("image_id", "category_id", "bbox"), path)):
        where = f"{path}, annotation {each.get('id', f'at index {at}')}"
        image, category = _image_id(each["image_id"]), _whole(each["category_id"], f"{where}: category_id")
        if image not in images:
            raise InputError(f"{where}: there is no image with the id {image}")
        if category not in categories:
            raise InputError(f"{where}: there is no category with the id {category}")
        flag = CROWD if _whole(each.get("iscrowd") or 0, f"{where}: iscrowd") else PLAIN
        annotations[image].boxes.append(Box(checked_corners(each["bbox"], where, True), categories[category], flag))

    paths = [folder / str(each["file_name"]).replace("\\", "/") for each in images.values()]
    for picture, annotation in zip(paths, annotations.values(), strict=True):
        if not picture.is_file():
            raise InputError(f"{annotation.where}: there is no file {picture}")
    return Examples(
        len(paths),
        {},
        lambda row: str(paths[row]),
        lambda: iter(paths),
        annotations=list(annotations.values()),
        categories=tuple(categories.values()),
    )


def _records(document: Any, section: str, keys: tuple[str, ...], path: Path) -> list[dict[str, Any]]:
    if not isinstance(document, dict) or not isinstance(records := document.get(section), list):
        raise InputError(f"{path} is not COCO JSON: it has no list of {section!r}")
    for at, record in enumerate(records):
        for key in keys:
            if not isinstance(record, dict) or record.get(key) is None:
                raise InputError(f"{path}: {section}[{at}] has no {key!r}")
    return records


def _by_id(document: Any, section: str, keys: tuple[str, ...], path: Path) -> dict[Any, dict[str, Any]]:
    found = {}
    for at, record in enumerate(_records(document, section, ("id", *keys), path)):
        key = _image_id(record["id"]) if section == "images" else _whole(record["id"], f"{path}: {section}[{at}].id")
        if key in found:
            raise InputError(f"{path}: two {section} have the id {key}")
        found[key] = record
    return found


def _image_id(value: Any) -> str:
    """Some tools use the file's name."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _whole(value: Any, what: str) -> int:
    try:
        if float(value).is_integer():
            return int(float(value))
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{what} must be a whole number, not {value!r:.60}")


def _size(image: dict[str, Any], path: Path) -> tuple[int, int] | None:
    width, height = (_whole(image.get(key) or 0, f"{path}, image {image['id']}: {key}") for key in ("width", "height"))
    return (width, height) if width and height else None
