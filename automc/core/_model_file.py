from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ModelFile:
    """An exported model, or its weights: on disk once it has been stored, and in memory until then.

    A file on disk is passed by reference, so a runtime opens it there and a run folder links to it.
    """

    source: bytes | Path = field(repr=False)

    @property
    def size_bytes(self) -> int:
        return self.source.stat().st_size if isinstance(self.source, Path) else len(self.source)

    def read(self) -> bytes:
        return self.source.read_bytes() if isinstance(self.source, Path) else self.source

    def __reduce__(self) -> tuple[Any, ...]:
        # Nodes share no disk, so another process gets the content.
        return ModelFile, (self.read(),)
