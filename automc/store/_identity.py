"""`automc.json`: what a search may not change when it resumes."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal
from uuid import uuid4

from pydantic import Field

from automc.core import SPACE_VERSION, InputError, from_json, to_json
from automc.store._atomic import write_file

_NEWER_KEYS = {"model.args"}
"""The first release did not record these."""


@dataclass(frozen=True)
class _Record:
    """The content of `automc.json`."""

    format: Literal[1]
    identity: dict[str, str]
    search_id: Annotated[str, Field(pattern=r"^[0-9a-f]*$")] = ""
    space_version: int = 1


def write_identity(path: Path, identity: dict[str, str], space_version: int) -> None:
    """The same identity keeps its ID; another is another search."""
    with suppress(OSError, InputError):
        stored = from_json(_Record, path.read_bytes(), path)
        if stored.identity == identity and stored.search_id and stored.space_version == space_version:
            return
    write_file(path, to_json(_Record(1, identity, uuid4().hex, space_version), indent=2))


def read_identity(path: Path) -> dict[str, str] | None:
    return from_json(_Record, path.read_bytes(), path).identity if path.is_file() else None


def read_search_id(path: Path) -> str:
    return from_json(_Record, path.read_bytes(), path).search_id if path.is_file() else ""


def read_space_version(path: Path) -> int:
    return from_json(_Record, path.read_bytes(), path).space_version if path.is_file() else SPACE_VERSION


def require_identity(path: Path, identity: dict[str, str]) -> None:
    if (stored := read_identity(path)) is None:
        raise InputError(f"{path} is missing, so this search cannot resume. Choose another `output`.")
    compared = stored.keys() | (identity.keys() - _NEWER_KEYS)
    if changed := sorted(key for key in compared if stored.get(key) != identity.get(key)):
        keys = ", ".join(f"`{key}`" for key in changed)
        raise InputError(
            f"{path.parent} holds a search with a different {keys}. Undo the change, or choose another `output`."
        )
