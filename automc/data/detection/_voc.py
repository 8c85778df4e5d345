"""Pascal VOC: an XML file for each image. Coordinates are taken as written, since tools differ on where they start."""

from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from automc.core import InputError
from automc.data._examples import Annotation, Box, Category, Examples
from automc.data.detection._boxes import DIFFICULT, PLAIN, checked_corners
from automc.data.readers._folder import images_in, printable, visible
from automc.data.readers._table import opened_as_text

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_DIFFICULTY = {"": PLAIN, "0": PLAIN, "false": PLAIN, "unspecified": PLAIN, "1": DIFFICULT, "true": DIFFICULT}


def read_voc(annotations: Path, images: Path, listed: Path | None = None) -> Examples:
    """The images that a list file names, or else all that are annotated."""
    files = {Path(each).stem: Path(each) for each in visible(annotations) if each.name.lower().endswith(".xml")}
    if not files:
        raise InputError(f"{annotations} holds no XML files")
    by_stem = defaultdict(list)
    for image in images_in(images):
        by_stem[image.stem].append(image)
    paths, found = [], []
    for path in _listed(listed, files, annotations) if listed else files.values():
        root = _parsed(path)
        paths.append(_image(path, Path(_text(root, "filename").replace("\\", "/")), by_stem, images))
        boxes = [_box(each, f"{path}, object {at}") for at, each in enumerate(root.findall("object"), 1)]
        found.append(Annotation(str(path), boxes, _size(root, path)))
    names = {box.category for each in found for box in each.boxes if isinstance(box.category, Category)}
    categories = tuple(sorted(names, key=lambda category: category.name))
    return Examples(
        len(paths), {}, lambda row: printable(paths[row]), lambda: iter(paths), annotations=found, categories=categories
    )


def _listed(path: Path, files: dict[str, Path], folder: Path) -> list[Path]:
    with opened_as_text(path) as file:
        names = {line: text.strip() for line, text in enumerate(file, 1) if text.strip()}
    for line, name in names.items():
        if name not in files:
            raise InputError(f"{path}, line {line}: there is no {folder / name}.xml")
    return [files[name] for name in names.values()]


def _parsed(path: Path) -> ElementTree.Element:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(f"{path} cannot be read as XML: {error}") from None
    if root.tag != "annotation":
        raise InputError(f"{path} is not a Pascal VOC file: it holds <{root.tag}>, not <annotation>")
    return root


def _text(element: ElementTree.Element, path: str) -> str:
    return element.findtext(path, "").strip()


def _image(path: Path, declared: Path, by_stem: dict[str, list[Path]], folder: Path) -> Path:
    """The annotation's own name comes first: renaming a pair of files leaves <filename> behind."""
    found = by_stem.get(path.stem) or by_stem.get(declared.stem)
    if not found:
        raise InputError(f"{path}: {folder} has no image named {path.stem}")
    found = [each for each in found if each.name == declared.name] or found
    if len(found) > 1:
        raise InputError(f"{path}: its image may be {found[0]} or {found[1]}")
    return found[0]


def _box(element: ElementTree.Element, where: str) -> Box:
    if not (name := _text(element, "name")):
        raise InputError(f"{where} has no <name>")
    if (difficult := _text(element, "difficult").lower()) not in _DIFFICULTY:
        raise InputError(f"{where}: <difficult> must be 0 or 1, not {difficult!r:.60}")
    corners = checked_corners([_text(element, f"bndbox/{corner}") for corner in _CORNERS], where)
    return Box(corners, Category(None, name), _DIFFICULTY[difficult])


def _size(root: ElementTree.Element, path: Path) -> tuple[int, int] | None:
    try:
        width, height = (int(float(_text(root, f"size/{side}") or 0)) for side in ("width", "height"))
    except (ValueError, OverflowError):
        raise InputError(f"{path}: the width and height in <size> must be numbers") from None
    return (width, height) if width and height else None
