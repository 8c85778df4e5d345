"""The seam for runtimes: what a value of `target.runtime` provides."""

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
from automc.core import InputError, Int8Format, ModelFile
from automc.runtimes.backends._command import check_command
from automc.runtimes.backends._runner import Batches, Runner

_LONGEST_CAUSE = 400


class Runtime(ABC):
    """An inference library that scores and times files. A new one implements `version` and `load`."""

    file_name: ClassVar[str] = "model.onnx"
    """The file that ships. A runtime with a format of its own names another, and writes it in `convert`."""

    is_thread_safe = False
    """Whether several threads may call one of its runners at once."""

    computes_on_calling_thread = False
    """Whether a runner that is given one thread does all its work on the caller's."""

    def __init__(self, target: TargetConfig) -> None:
        self.target = target

    @abstractmethod
    def version(self) -> str:
        """The library's name and version. Raises InputError if this machine lacks it."""

    @abstractmethod
    def load(self, file: ModelFile, threads: int, batch: Any) -> Runner:
        """Opens an ONNX file. Unless `batch` is None, it will only be given inputs of those shapes."""

    def convert(self, file: ModelFile) -> ModelFile:
        """The file that ships, from the ONNX one."""
        return file

    @property
    def packs_weights(self) -> bool:
        """Whether the file that ships can hold packed low-bit or sparse weights."""
        return False

    @property
    def has_float16(self) -> bool:
        """Whether it has float16 kernels."""
        return False

    @property
    def has_own_latency_table(self) -> bool:
        """Whether single layers are timed on this very target. Otherwise ONNX Runtime's times are only a guide."""
        return False

    @property
    def int8_format(self) -> Int8Format:
        """The form of int8 that files are written in. This one has only standard operators."""
        weight_bits = self.target.weight_bits
        if weight_bits == "auto":
            weight_bits = 7 if self.may_saturate else 8
        return Int8Format(weight_levels={7: 64, 8: 127}[weight_bits], channel_alignment=1, lstm_kernel=False)

    @property
    def may_saturate(self) -> bool:
        """Whether int8 sums may be taken in 16 bits where the file is deployed, as on x86 without VNNI."""
        return not (self.is_timed_here and platform.machine() in ("aarch64", "arm64"))

    @property
    def is_timed_here(self) -> bool:
        return not (self.target.command or self.target.resource)

    def check(self) -> None:
        """Raises InputError if this machine lacks the runtime, or `target.command`."""
        self.version()
        # With a resource, only the node that has it needs the command.
        if self.target.command and not self.target.resource:
            check_command(self.target.command)

    def hardware(self) -> str:
        """What a latency was measured on."""
        return f"{processor()}, {self.version()}"

    def open(self, file: ModelFile, threads: int = 1, batch: Any = None) -> Runner:
        """Loads a file. A failure is an InputError that names its cause."""
        # Dynamic int8 gives a whole batch one scale, so the score depends on the batch that is deployed.
        is_dynamic = batch is None and b"DynamicQuantize" in file.read()
        # Batches that small are not worth splitting between threads, so each thread takes whole ones.
        parallel = threads if is_dynamic and self.is_thread_safe else 1
        with self.explaining_failures():
            runner = self.load(file, threads // parallel, None if isinstance(batch, Batches) else batch)
        runner.parallel_batches = parallel
        if is_dynamic:
            runner.usual_batch_size = self.target.batch_size
        return runner

    def cpu_fallback(self, file: ModelFile) -> float | None:
        """The share of a file's nodes that an execution provider leaves to the CPU's. None for any other runtime."""
        return None

    def shipped(self, file: ModelFile) -> ModelFile:
        """The file in the runtime's own format. A failure is an InputError that names its cause."""
        with self.explaining_failures():
            return self.convert(file)

    def extra_files(self, file: ModelFile) -> dict[str, ModelFile]:
        """What a model's folder holds for this runtime beside the ONNX file, by name."""
        return {} if self.file_name == Runtime.file_name else {self.file_name: self.shipped(file)}

    def size_bytes(self, file: ModelFile) -> int:
        """The size of the file that ships."""
        return self.shipped(file).size_bytes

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
            raise InputError(f"{self.target.runtime} cannot run the model: {cause}") from error

    def import_extra(self, module: str) -> ModuleType:
        """Imports a module that comes with the extra of the runtime's own name."""
        try:
            return import_module(module)
        except ImportError as error:
            name = self.target.runtime
            raise InputError(f"The runtime {name} needs an extra: pip install 'automc[{name}]' ({error})") from None


def content_of(file: ModelFile) -> bytes:
    """An ONNX file, with any external data inside."""
    if isinstance(file.source, Path):
        return onnx.load(file.source, format="protobuf").SerializeToString()
    return file.source


@cache
def processor() -> str:
    info = Path("/proc/cpuinfo")
    return processor_name(info.read_text() if info.exists() else "")


def processor_name(cpuinfo: str) -> str:
    """The instruction sets tell apart virtual CPUs that share a name, and the part numbers ARM's, which have none."""
    pairs = [(key.strip(), value.strip()) for key, _, value in (line.partition(":") for line in cpuinfo.splitlines())]
    fields = dict(pairs)
    flags = fields.get("flags", fields.get("Features", "")).split()
    useful = [flag for flag in ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp") if flag in flags]
    name = fields.get("model name") or platform.processor() or platform.machine()
    # Big and little cores are different parts.
    if parts := sorted({value for key, value in pairs if key == "CPU part"}):
        name += f", implementer {fields.get('CPU implementer')}, part {' and '.join(parts)}"
    return f"{name} ({', '.join(useful) or platform.machine()})"
