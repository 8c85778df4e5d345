"""Writes that a reader, or a kill, never sees half done."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4

_SCRATCH = ".automc-tmp"
_REPLACED = ".automc-old"


def write_file(path: Path, content: bytes) -> None:
    with replacing_file(path) as scratch:
        scratch.write_bytes(content)


@contextmanager
def replacing_file(path: Path) -> Iterator[Path]:
    """Yields a scratch path to write, which then takes the place of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = _scratch_beside(path)
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields a scratch folder to fill, which then takes the place of `path`."""
    scratch = _scratch_beside(path)
    # A rename cannot overwrite a folder. The old one steps aside, under a name that `recover` can undo.
    replaced = path.with_name(f".{path.name}{_REPLACED}")
    scratch.mkdir(parents=True)
    try:
        yield scratch
        if path.exists():
            remove_folder(replaced)
            path.rename(replaced)
        scratch.rename(path)
    finally:
        remove_folder(scratch)
    remove_folder(replaced)


def remove_folder(path: Path) -> None:
    if path.exists():
        _remove(path.rename(_scratch_beside(path)))


def recover(folder: Path) -> None:
    """Undo the writes into `folder` that a kill cut short. Nothing else may be writing there."""
    for replaced in list(folder.glob(f".?*{_REPLACED}")):
        path = folder / replaced.name.removesuffix(_REPLACED)[1:]
        if path.exists():
            remove_folder(replaced)
        else:
            replaced.rename(path)
    for scratch in list(folder.glob(f".*{_SCRATCH}")):
        _remove(scratch)


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".{uuid4().hex}{_SCRATCH}")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink()
