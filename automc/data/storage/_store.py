"""Chooses between memory and disk for the decoded inputs, and refuses data that fits in neither."""

import shutil
import tempfile
from collections.abc import Iterable

import numpy as np

from automc.core import InputError
from automc.data.storage._disk_cache import DiskArray, DiskCache, shared_file
from automc.data.storage._memory import available_memory


class Store:
    """Keeps `size` bytes of decoded inputs: in memory, or in one file if they exceed `memory`."""

    def __init__(self, size: int, memory: int, advice: str) -> None:
        self.disk_cache: DiskCache | None = None
        if size <= memory:
            require_memory(size, "Lower data.memory, so that it is streamed from disk.")
            return
        folder = tempfile.gettempdir()
        if size > (free := shutil.disk_usage(folder).free):
            raise InputError(
                f"The data needs {size / 1e9:,.1f} GB of disk, and {folder} has {free / 1e9:,.1f} GB free. "
                f"Set TMPDIR to a larger disk, or {advice}"
            )
        self._file, path = shared_file()
        self.disk_cache = DiskCache.owning(self._file, path, size)

    def keep(self, chunks: Iterable[np.ndarray], shape: tuple[int, ...], dtype: type) -> np.ndarray | DiskArray:
        if self.disk_cache is None:
            array: np.ndarray = np.empty(shape, dtype)
            start = 0
            for chunk in chunks:
                array[start : start + len(chunk)] = chunk
                start += len(chunk)
            return array
        offset = self._file.tell()
        for chunk in chunks:
            try:
                self._file.write(chunk.data)
                self._file.flush()
            except OSError as error:
                raise InputError(f"The data cannot be written to {tempfile.gettempdir()}: {error.strerror}") from None
        return DiskArray(self.disk_cache, offset, shape, np.dtype(dtype))


def require_memory(size: int, advice: str) -> None:
    """Refuse data of `size` bytes that the machine cannot hold, before the kernel kills the process for it."""
    # Splitting the data, and sharing it with the workers, each hold a second copy for a while.
    needed, available = 2 * size, available_memory()
    if needed > available:
        raise InputError(
            f"The data needs {needed / 1e9:,.1f} GB of memory, and {available / 1e9:,.1f} GB is available. {advice}"
        )
