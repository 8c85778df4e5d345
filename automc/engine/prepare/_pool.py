"""Where preparing runs its independent jobs."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from automc.core import Kernel, KernelTime
from automc.runtimes import LatencyTimer

Job = TypeVar("Job")
Result = TypeVar("Result")
Work = Callable[[Job, Callable[[], bool]], Result]
"""Takes a job, and a function that tells whether time has run out."""


class Pool:
    """Runs jobs in this process, one after another. A subclass spreads them over a cluster."""

    size = 1
    """How many jobs may run at once."""

    def __init__(self, timer: LatencyTimer) -> None:
        self._timer = timer

    def map(
        self, work: Work[Job, Result], jobs: Sequence[Job], seconds_left: Callable[[], float]
    ) -> Iterator[tuple[Job, Result]]:
        """Begins the jobs in order while there is time, and yields each with its result as it ends."""
        for job in jobs:
            if seconds_left() < 0:
                return
            yield job, work(job, lambda: seconds_left() < 0)

    def prepare_timers(self) -> int:
        """Readies the pool for `time_kernels`, and says among how many timers that shares its kernels."""
        return 1

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[KernelTime]:
        return self._timer.kernels(kernels)
