"""The cache of measurements, outside any run folder."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import TypeVar

from automc.core import InputError, from_json, to_json
from automc.store._atomic import write_file

T = TypeVar("T")


class Cache:
    """Measurements that searches share. It only ever saves time, so nothing that goes wrong with it is an error."""

    def __init__(self, root: Path | None = None) -> None:
        caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        self.root = root or Path(os.environ.get("AUTOMC_CACHE") or Path(caches, "automc"))

    def fetch(
        self, kind: type[T], key: Sequence[str], compute: Callable[[], T], keep: Callable[[T], bool] = lambda _: True
    ) -> T:
        """The dataclass stored under `key`, which must name all that `compute` depends on."""
        digest = hashlib.sha256(json.dumps([version("automc"), kind.__qualname__, *key]).encode()).hexdigest()
        path = self.root / f"{digest}.json"
        with suppress(OSError, InputError):
            return from_json(kind, path.read_bytes(), path)
        value = compute()
        if keep(value):
            with suppress(OSError):
                write_file(path, to_json(value))
        return value
