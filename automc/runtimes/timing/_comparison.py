"""Is it really faster? Times any ONNX or GGUF files side by side."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from automc.config import TargetConfig
from automc.core import GGUF, InputError, ModelFile
from automc.runtimes.backends._llamacpp import timed_tokens
from automc.runtimes.backends._registry import runtime_of
from automc.runtimes.timing._inputs import BenchmarkInput, Shapes, benchmark_inputs
from automc.runtimes.timing._timer import LatencyTimer


@dataclass(frozen=True)
class Comparison:
    """One file's row in `automc bench`."""

    file: str
    latency_ms: float
    """At the machine's quietest moments."""
    median_ms: float
    p95_ms: float
    speedup: float
    """The first file's `latency_ms` over this one's."""
    speedup_range: tuple[float, float] | None
    throughput: float
    """Examples a second, at the median."""
    size_bytes: int
    shapes: dict[str, list[int]]
    assumed_shapes: tuple[str, ...]
    threads: int
    hardware: str
    cpu_fallback: float | None
    """The share of its nodes that an execution provider leaves to the CPU's."""


def compare_files(
    paths: Sequence[Path], target: TargetConfig, shapes: Shapes, batch_size: int | None, seconds: float
) -> list[Comparison]:
    """Times and sizes files side by side. Without a `batch_size`, each file's own shapes give it."""
    if any(path.suffix.lower() == ".gguf" for path in paths):
        target = target.model_copy(update={"runtime": "llamacpp"})
    runtime, timer = runtime_of(target), LatencyTimer(target)
    runtime.check()
    if runtime.file_name != GGUF:
        files = benchmark_inputs(paths, shapes, batch_size)
    elif shapes or batch_size not in (None, 1):
        raise InputError("A GGUF file is timed on one generated token, so it takes no --shape or --batch-size")
    else:
        files = [BenchmarkInput(path, {"tokens": timed_tokens()}, (), path.stat().st_size) for path in paths]
    sizes = [_shipped_size(file, target) for file in files]
    timings = timer.in_turn([(ModelFile(file.path), file.batch) for file in files], seconds)
    return [
        Comparison(
            str(file.path),
            timing.ms,
            timing.median_ms,
            timing.p95_ms,
            timings[0].ms / timing.ms,
            timing.speedup_range,
            1000 * _examples(file) / timing.median_ms,
            size,
            {name: list(tensor.shape) for name, tensor in file.batch.items()},
            file.assumed,
            target.threads,
            timer.hardware(),
            runtime.cpu_fallback(ModelFile(file.path)),
        )
        for file, timing, size in zip(files, timings, sizes, strict=True)
    ]


def _examples(file: BenchmarkInput) -> int:
    return next((len(tensor) for tensor in file.batch.values() if tensor.ndim), 1)


def _shipped_size(file: BenchmarkInput, target: TargetConfig) -> int:
    """The file's size in the runtime's format. It also runs the file once, so that an error can name it."""
    runtime = runtime_of(target.model_copy(update={"batch_size": _examples(file)}))
    try:
        with runtime.explaining_failures():
            runner = runtime.open(ModelFile(file.path), target.threads, file.batch)
            runner.run(runner.feed(file.batch))
            converted = runtime.extra_files(ModelFile(file.path))
            return converted[runtime.file_name].size_bytes if converted else file.size_bytes
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from None
