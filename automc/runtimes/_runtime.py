"""What a value of `target.runtime` must provide."""

import platform
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import onnx

from automc.config import TargetConfig
from automc.core import InputError
from automc.runtimes._runner import Runner

_LONGEST_CAUSE = 400


class Runtime(ABC):
    suffix: ClassVar[str] = ".onnx"
    """That of the file which ships."""
    unpacks: ClassVar[bool] = True
    """Whether that file can hold packed weights."""

    def __init__(self, target: TargetConfig) -> None:
        self._target = target

    @abstractmethod
    def check(self) -> None:
        """Raises InputError if this machine lacks the runtime."""

    @abstractmethod
    def hardware(self) -> str:
        """What a latency was measured on."""

    @abstractmethod
    def open(self, file: bytes | Path, threads: int, batch: Any = None) -> Runner:
        """`file` is ONNX. With `batch`, it will only be given inputs of those shapes."""

    def shipped(self, file: bytes) -> bytes:
        """The file that a deployer loads, from the ONNX one."""
        return file

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # Each runtime has many kinds of its own.
            # OpenVINO begins with the places in its source that the error passed through.
            lines = [line for line in str(error).splitlines() if not line.startswith(("Exception from ", "Check '"))]
            cause = " ".join(" ".join(lines).split())[:_LONGEST_CAUSE] or type(error).__name__
            raise InputError(f"{self._target.runtime} cannot run the model: {cause}") from error

    def _imported(self, module: str) -> ModuleType:
        """For a runtime that comes with the extra of its own name."""
        try:
            return import_module(module)
        except ImportError as error:
            name = self._target.runtime
            raise InputError(f"The runtime {name} needs an extra: pip install 'automc[{name}]' ({error})") from None


def content_of(file: bytes | Path) -> bytes:
    """With any external data inside."""
    return onnx.load(file, format="protobuf").SerializeToString() if isinstance(file, Path) else file


@cache
def processor() -> str:
    """The instruction sets tell apart virtual CPUs that share a name."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = fields.get("flags", fields.get("Features", "")).split()
    useful = [flag for flag in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp") if flag in flags]
    name = fields.get("model name") or platform.processor() or platform.machine()
    return f"{name} ({', '.join(useful) or platform.machine()})"
