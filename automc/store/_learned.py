"""What earlier searches learned, in the cache's `learned` folder."""

import os
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from automc.core import InputError, from_json, to_json
from automc.store._atomic import write_file
from automc.store._cache import Cache

T = TypeVar("T")

_MOST_SEARCHES = 200


class LearnedCache:
    """A file for each search, so that searches side by side need no lock. Nothing that goes wrong is an error.

    With `AUTOMC_LEARN=0` it is neither read nor written.
    """

    def __init__(self) -> None:
        self._folder = Cache().root / "learned" / version("automc")
        self._enabled = os.environ.get("AUTOMC_LEARN", "").lower() not in ("0", "false", "no", "off")

    def read(self, kind: type[T], without: str) -> list[T]:
        """The latest first. `without` is the ID of a search that resumes, which has its own trials already."""
        found = []
        for path in self._latest_first():
            if path.stem != without:
                with suppress(OSError, InputError):
                    found.append(from_json(kind, path.read_bytes(), path))
        return found

    def write(self, search_id: str, value: object) -> None:
        if not self._enabled:
            return
        with suppress(OSError):
            write_file(self._folder / f"{search_id}.json", to_json(value))
            for path in self._latest_first()[_MOST_SEARCHES:]:
                path.unlink()

    def _latest_first(self) -> list[Path]:
        if not self._enabled:
            return []
        written = {}
        with suppress(OSError):
            for path in self._folder.glob("*.json"):
                # Another search may just have deleted it.
                with suppress(FileNotFoundError):
                    written[path] = path.stat().st_mtime_ns
        return sorted(written, key=written.__getitem__, reverse=True)
