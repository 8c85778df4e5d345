"""Times sessions that are already open."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from automc.runtimes._runner import Runner
from automc.runtimes._timing import Call, time_copies, time_pair


def time_in_turn(files: Sequence[tuple[Runner, Any]], seconds: float) -> list[float]:
    return [timing.ms for timing in time_copies([[_call(*file) for file in files]], seconds)]


def time_beside(reference: tuple[Runner, Any], file: tuple[Runner, Any], seconds: float) -> tuple[float, float]:
    return time_pair(_call(*reference), _call(*file), seconds)


def _call(runner: Runner, inputs: Any) -> Call:
    return partial(runner.run, runner.feed(inputs))
