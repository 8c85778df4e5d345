"""Folders of images, with a subfolder for each class."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from automc.core import InputError
from automc.data._examples import Examples

# HEIC and JPEG XL cannot be decoded. They are listed so that they are reported, not passed over as stray files.
_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".heic", ".heif", ".jxl"),
}


@contextmanager
def naming_unreadable_files() -> Iterator[None]:
    """Turns an OSError into an InputError that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}") from None


def read_folder(root: Path, unlabelled: bool, may_lack_labels: bool) -> Examples:
    """A folder with a subfolder of images for each class, or just with images."""
    with naming_unreadable_files():
        if unlabelled or (may_lack_labels and not any(entry.is_dir() for entry in visible(root))):
            paths, labels = list(images_in(root)), {}
        else:
            classes = dict(_classes(root))
            paths = [path for images in classes.values() for path in images]
            labels = {"": [name for name, images in classes.items() for _ in images]}
    return Examples(len(paths), labels, lambda row: printable(paths[row]), lambda: iter(paths))


def _classes(root: Path) -> Iterator[tuple[str, list[Path]]]:
    for entry in visible(root):
        if entry.is_dir():
            if printable(entry.name) != entry.name:
                raise InputError(f"The name of the class folder {printable(entry.path)} is not UTF-8. Rename it")
            images = list(images_in(Path(entry)))
            # Passing over an empty class would shift the outputs of all that follow it.
            if not images:
                raise InputError(f"{entry.path} holds no images. Each subfolder of {root} must be a class")
            yield entry.name, images
        elif _is_image(entry):
            raise InputError(
                f"{entry.path} has no class. Put it in a subfolder named after its class, or set data.label=none"
            )


def printable(path: str | Path) -> str:
    """A path as text that can be printed and saved, with escapes for any bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def visible(folder: Path) -> list[os.DirEntry[str]]:
    entries = (entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(entries, key=lambda entry: entry.name)


def _is_image(entry: os.DirEntry[str]) -> bool:
    return Path(entry.name).suffix.lower() in _SUFFIXES


def images_in(folder: Path) -> Iterator[Path]:
    for entry in visible(folder):
        if entry.is_dir():
            yield from images_in(Path(entry))
        elif _is_image(entry):
            yield Path(entry)
