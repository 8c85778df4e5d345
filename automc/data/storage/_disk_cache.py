"""Decoded data on disk. It is read with `pread`: mapped pages would count as each process's own memory."""

import math
import os
import sys
import tempfile
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import numpy as np

from automc.core import AutomcError

CHUNK_BYTES = 8_000_000


def shared_file() -> tuple[IO[bytes], str]:
    """A temporary file, and the path by which other processes open it.

    On Linux it has no name, so that it goes with this process, however that ends.
    """
    if sys.platform == "linux":
        file = tempfile.TemporaryFile()  # noqa: SIM115
        return file, f"/proc/{os.getpid()}/fd/{file.fileno()}"
    named = tempfile.NamedTemporaryFile(prefix="automc-")  # noqa: SIM115
    return named, named.name


class DiskCache:
    """The file that all of a search's streamed arrays share. On another machine, set `path` to a copy of it."""

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size
        self._opened: dict[str, int] = {}

    @classmethod
    def owning(cls, file: IO[bytes], path: str, size: int) -> "DiskCache":
        """The `shared_file` goes when the cache does."""
        disk_cache = cls(path, size)
        disk_cache._opened[disk_cache.path] = file.fileno()
        weakref.finalize(disk_cache, file.close)
        return disk_cache

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache, (self.path, self.size)

    def read(self, starts: list[int], length: int, into: memoryview) -> None:
        """Reads `length` bytes from each start into the buffer, one after another."""
        descriptor = self._descriptor()
        for at, start in enumerate(starts):
            if os.preadv(descriptor, [into[at * length : (at + 1) * length]], start) != length:
                raise AutomcError(f"The decoded data in {self.path} is cut short")

    def _descriptor(self) -> int:
        if self.path not in self._opened:
            try:
                descriptor = os.open(self.path, os.O_RDONLY)
            except OSError as error:
                raise AutomcError(f"The decoded data in {self.path} cannot be read: {error.strerror}") from None
            weakref.finalize(self, os.close, descriptor)
            if os.fstat(descriptor).st_size != self.size:
                raise AutomcError(f"{self.path} is not the decoded data, which has {self.size:,} bytes")
            self._opened[self.path] = descriptor
        return self._opened[self.path]


@dataclass(frozen=True, eq=False)
class DiskArray:
    """An array in a `DiskCache`, with as much of numpy's interface as a split uses."""

    disk_cache: DiskCache
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    rows: np.ndarray | None = None
    """For a subset, each row's place among those stored."""

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray) -> "DiskArray":
        """A subset, of which nothing is read yet."""
        return replace(self, shape=(len(rows), *self.shape[1:]), rows=self._stored(rows))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        assert axis == 0
        taken, length = np.empty((len(rows), *self.shape[1:]), self.dtype), _row_bytes(self)
        self.disk_cache.read(
            (self.offset + self._stored(rows) * length).tolist(), length, taken.reshape(-1).view("B").data
        )
        return taken

    def _stored(self, rows: np.ndarray) -> np.ndarray:
        # The bytes beyond either end are another split's.
        if len(rows) and not 0 <= rows.min() <= rows.max() < len(self):
            raise IndexError(f"a row is outside the {len(self)} that there are")
        return rows.astype(np.int64) if self.rows is None else self.rows[rows]


def chunks_of(array: np.ndarray | DiskArray) -> Iterator[np.ndarray]:
    """Contiguous copies of all the rows, a few megabytes at a time."""
    # While it is being read, each row also costs a Python integer.
    step = max(CHUNK_BYTES // (_row_bytes(array) + 64), 1)
    for start in range(0, len(array), step):
        yield array.take(np.arange(start, min(start + step, len(array))), axis=0)


def _row_bytes(array: np.ndarray | DiskArray) -> int:
    return math.prod(array.shape[1:]) * array.dtype.itemsize
