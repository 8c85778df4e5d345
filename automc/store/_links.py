"""Keeps each model file once in a run folder, as hard links."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

from automc.core import ModelFile
from automc.store._atomic import replacing_file


def link_file(source: Path, target: Path) -> None:
    """Gives `source` a second name, or copies it where the file system has no links between the two places."""
    with replacing_file(target) as scratch:
        try:
            scratch.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, scratch)


class FileLinker:
    """Writes model files, or links to an equal file that one of `folders` already holds.

    Files from elsewhere are copied, since their owners may change them.
    """

    def __init__(self, folders: Iterable[Path]) -> None:
        self._folders = tuple(folders)
        self._digests: dict[tuple[int, ...], str] = {}

    def write(self, file: ModelFile, path: Path) -> None:
        digest = self.digest(file)
        if equal := self._find(file.size_bytes, digest):
            link_file(equal, path)
        else:
            with replacing_file(path) as scratch:
                if isinstance(file.source, Path):
                    shutil.copyfile(file.source, scratch)
                else:
                    scratch.write_bytes(file.source)
        self._digests[_version(path)] = digest

    def digest(self, file: ModelFile) -> str:
        """The SHA-256 of its content. A file on disk is read in pieces, and only once while it stays unchanged."""
        if not isinstance(file.source, Path):
            return hashlib.sha256(file.source).hexdigest()
        version = _version(file.source)
        if version not in self._digests:
            with file.source.open("rb") as stream:
                self._digests[version] = hashlib.file_digest(stream, "sha256").hexdigest()
        return self._digests[version]

    def _find(self, size: int, digest: str) -> Path | None:
        for folder in self._folders:
            for path in folder.rglob("*"):
                is_candidate = path.is_file() and not path.is_symlink() and path.stat().st_size == size
                if is_candidate and self.digest(ModelFile(path)) == digest:
                    return path
        return None


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
