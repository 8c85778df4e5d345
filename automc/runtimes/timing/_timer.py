"""Times files as a target says. Arguments and results are plain values, so a timer can stand on another node."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from torch.utils._pytree import tree_leaves

from automc.config import TargetConfig
from automc.core import Kernel, KernelTime, ModelFile
from automc.runtimes.backends._command import ask_command
from automc.runtimes.backends._registry import runtime_of
from automc.runtimes.backends._runner import Batches
from automc.runtimes.timing._kernels import time_kernels
from automc.runtimes.timing._statistics import Call, Rounds, Timing, summarise, time_copies, time_pair

Timed = tuple[ModelFile, Any]
"""An ONNX file, and the batch that it is timed on. On several `Batches`, its time is their mean."""

# Where a session's buffers happen to lie changes its time by a few percent.
_MOST_COPIES = 6
_SHARE_FOR_OPENING = 0.2


class LatencyTimer:
    """Measures latency on the target's runtime, or through `target.command`."""

    def __init__(self, target: TargetConfig) -> None:
        self._target = target
        self._clock = (_CommandClock if target.command else _RuntimeClock)(target)

    def hardware(self) -> str:
        """What a latency was measured on."""
        return self._clock.hardware()

    def in_turn(self, files: Sequence[Timed], seconds: float) -> list[Timing]:
        return self._clock.in_turn(files, seconds)

    def beside(self, file: Timed, references: Sequence[tuple[Timed, float]]) -> list[tuple[float, float]]:
        """For each reference and its seconds, its typical milliseconds and those of `file`."""
        return self._clock.beside(file, references)

    def kernels(self, kernels: Sequence[Kernel]) -> list[KernelTime]:
        """Times single layers, always on ONNX Runtime's CPU provider."""
        target = self._target
        return time_kernels(kernels, target.batch_size, target.threads, runtime_of(target).int8_format.width_folding)


def _each(batch: Any) -> tuple[Any, ...]:
    return batch.each if isinstance(batch, Batches) else (batch,)


class _Clock(ABC):
    """A source of latencies, which keeps the reference files that it has prepared."""

    def __init__(self, target: TargetConfig) -> None:
        self._target, self._runtime = target, runtime_of(target)
        self._references: dict[object, Any] = {}

    @abstractmethod
    def _prepare(self, timed: Timed) -> Any: ...

    def _reference(self, timed: Timed) -> Any:
        """Prepared only once. It is known by its content, as each call from another node brings a new copy."""
        file, batch = timed
        key = hashlib.sha256(file.read()).digest(), *(tensor.shape for tensor in tree_leaves(_each(batch)))
        if key not in self._references:
            self._references[key] = self._prepare(timed)
        return self._references[key]


class _RuntimeClock(_Clock):
    """Runs files in this process."""

    def hardware(self) -> str:
        return self._runtime.hardware()

    def in_turn(self, files: Sequence[Timed], seconds: float) -> list[Timing]:
        copies: list[list[Call]] = []
        end = perf_counter() + _SHARE_FOR_OPENING * seconds
        while not copies or (len(copies) < _MOST_COPIES and perf_counter() < end):
            copies.append([self._prepare(file) for file in files])
        return time_copies(copies, seconds)

    def beside(self, file: Timed, references: Sequence[tuple[Timed, float]]) -> list[tuple[float, float]]:
        own = self._prepare(file)
        here = self._runtime.computes_on_calling_thread and self._target.threads == 1
        return [time_pair(self._reference(reference), own, seconds, here) for reference, seconds in references]

    def _prepare(self, timed: Timed) -> Call:
        file, batch = timed
        with self._runtime.explaining_failures():
            runner = self._runtime.open(file, self._target.threads, batch)
            call = Call(runner.run, [runner.feed(each) for each in _each(batch)])
            call()
        return call


class _CommandClock(_Clock):
    """Asks `target.command`."""

    def hardware(self) -> str:
        return f"the device that `{self._target.command}` times"

    def in_turn(self, files: Sequence[Timed], seconds: float) -> list[Timing]:
        rounds: Rounds = []
        start = perf_counter()
        # A round may take minutes, so one begins only if it should end in time.
        while not rounds or (perf_counter() - start) * (1 + 1 / len(rounds)) < seconds:
            rounds.append([[self._prepare(file)] for file in files])
        return summarise(rounds)

    def beside(self, file: Timed, references: Sequence[tuple[Timed, float]]) -> list[tuple[float, float]]:
        own = self._prepare(file)
        return [(self._reference(reference), own) for reference, _ in references]

    def _prepare(self, timed: Timed) -> float:
        return ask_command(self._target, self._runtime.shipped(timed[0]), self._runtime.file_name)
