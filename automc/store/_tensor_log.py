"""`quantized/`: a language model's matrices in each of their types, which grows a block at a time."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from automc.core import InputError, from_json, to_json
from automc.store._atomic import write_file


@dataclass(frozen=True)
class StoredMatrix:
    """Where one matrix lies in one type, and the KL divergence that it is predicted to cause."""

    offset: int
    sensitivity: float


@dataclass(frozen=True)
class _Index:
    """`index.json`. It is written after the bytes that it lists."""

    format: Literal[1] = 1
    search_id: str = ""
    matrices: dict[str, dict[str, StoredMatrix]] = field(default_factory=dict)
    removals: dict[str, float] = field(default_factory=dict)
    size: int = 0


class TensorLog:
    """One file of packed rows, and its index. Whatever is missing, damaged or another search's is made again."""

    def __init__(self, data: Path, index: Path, search_id: str) -> None:
        self.path, self._index_path = data, index
        try:
            found = from_json(_Index, index.read_bytes(), index)
            is_whole = found.search_id == search_id and data.stat().st_size >= found.size
        except (OSError, InputError):
            is_whole = False
        found = found if is_whole else _Index(search_id=search_id)
        self._search_id, self.size = search_id, found.size
        self.matrices, self.removals = found.matrices, found.removals
        """By module and type; and each block's sensitivity to being removed."""
        data.parent.mkdir(exist_ok=True)
        with data.open("ab") as file:
            file.truncate(self.size)

    def append(self, matrices: Iterable[tuple[str, str, memoryview, float]]) -> None:
        """Stores quantized matrices. Each is a module, a type, its bytes and its sensitivity."""
        with self.path.open("ab") as file:
            for module, type_name, content, sensitivity in matrices:
                self.matrices.setdefault(module, {})[type_name] = StoredMatrix(self.size, sensitivity)
                self.size += file.write(content)
            file.flush()
            os.fsync(file.fileno())
        write_file(self._index_path, to_json(_Index(1, self._search_id, self.matrices, self.removals, self.size)))
