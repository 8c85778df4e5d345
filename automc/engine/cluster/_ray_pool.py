"""Spreads the ranking, the sensitivities and the latency table over the cluster."""

import gc
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil
from time import monotonic
from typing import Any

import ray
import torch
from ray.exceptions import RayError

from automc.config import TargetConfig
from automc.core import Kernel, KernelTime
from automc.engine.cluster._broadcast import get_by_value, put_by_value
from automc.engine.cluster._connection import live_nodes
from automc.engine.cluster._jobs import share_nodes
from automc.engine.prepare._pool import Job, Pool, Result, Work
from automc.runtimes import LatencyTimer

# Timers that share a node disturb each other through its caches, so they leave most of its cores idle.
_CORES_FOR_A_TIMED_THREAD = 4
# How long a job may run on after its time, before its worker counts as hung.
_GRACE_SECONDS = 10.0
_TIMING_SECONDS = 20.0


@dataclass(frozen=True)
class _Place:
    """Where a worker runs."""

    node: str
    hardware: str


class _Worker:
    """An actor that keeps the current work, and so all that its jobs have in common."""

    def __init__(self, target: TargetConfig, threads: int) -> None:
        gc.freeze()
        torch.set_num_threads(threads)
        self._timer = LatencyTimer(target)
        self._source: Any = None
        self._work: Any = None

    def place(self) -> _Place:
        return _Place(ray.get_runtime_context().get_node_id(), self._timer.hardware())

    def run(self, source: list[Any], job: Any, seconds: float) -> Any:
        """Runs one job. The work's reference comes in a list, or Ray would fetch it for every job."""
        end = monotonic() + seconds
        if source != self._source:
            self._source, self._work = source, get_by_value(source[0])
        return self._work(job, lambda: monotonic() > end)

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[KernelTime]:
        return self._timer.kernels(kernels)


class RayPool(Pool):
    """Runs jobs on Ray actors, which start with the first job.

    This process takes jobs too until they are ready, and again if they fail. So a cluster that is busy, slow to start
    or losing nodes gives the results that this machine would.
    """

    def __init__(self, timer: LatencyTimer, target: TargetConfig, job_bytes: int) -> None:
        super().__init__(timer)
        self._target = target
        nodes = [replace(node, gpus=0) for node in live_nodes() if node.cpus]
        self.size, self._threads, self._memory = share_nodes(nodes, job_bytes)
        self._has_started = False
        self._starting: dict[Any, Any] = {}
        """Workers, by the reference to their place."""
        self._ready: dict[Any, _Place] = {}
        self._timers: list[Any] = []

    def close(self) -> None:
        """Leaves the cores to the trials."""
        self._stop_starting()
        for worker in list(self._ready):
            self._drop(worker)

    def map(
        self, work: Work[Job, Result], jobs: Sequence[Job], seconds_left: Callable[[], float]
    ) -> Iterator[tuple[Job, Result]]:
        self._start()
        source, waiting = [put_by_value(work)], deque(jobs)
        running: dict[Any, tuple[Any, Job]] = {}
        while running or (waiting and seconds_left() >= 0):
            self._admit()
            for worker in self._ready.keys() - {worker for worker, _ in running.values()}:
                if waiting and seconds_left() >= 0:
                    job = waiting.popleft()
                    running[worker.run.remote(source, job, seconds_left())] = worker, job
            works_too = bool(waiting) and self._is_short_of_workers()
            if works_too:
                yield from super().map(work, [waiting.popleft()], seconds_left)
            ended, _ = ray.wait(list(running), timeout=0 if works_too else 0.2)
            for each in ended:
                worker, job = running.pop(each)
                try:
                    result = ray.get(each)
                except RayError:
                    # If the fault is the job's own, it is raised here once no worker is left.
                    self._drop(worker)
                    waiting.appendleft(job)
                else:
                    yield job, result
            if not ended and seconds_left() < -_GRACE_SECONDS:
                for worker, _ in running.values():
                    self._drop(worker)
                return

    def prepare_timers(self) -> int:
        """Chooses the workers that time kernels, and counts them.

        Only workers on hardware like the target's may time, and none where the target is a device.
        """
        self._admit()
        # Their imports would disturb the timing.
        self._stop_starting()
        self._timers = []
        if self._ready and not (self._target.resource or self._target.command):
            hardware, taken = self._timer.hardware(), Counter[str]()
            cpus = {node["NodeID"]: node["Resources"].get("CPU", 0) // self._target.threads for node in ray.nodes()}
            for worker, place in self._ready.items():
                if place.hardware == hardware and taken[place.node] < cpus[place.node] / _CORES_FOR_A_TIMED_THREAD:
                    taken[place.node] += 1
                    self._timers.append(worker)
        return max(len(self._timers), 1)

    def time_kernels(self, kernels: Sequence[Kernel]) -> list[KernelTime]:
        if self._timers:
            size = ceil(len(kernels) / len(self._timers))
            shares = zip(self._timers, range(0, len(kernels), size), strict=False)
            with suppress(RayError):
                timing = [timer.time_kernels.remote(kernels[at : at + size]) for timer, at in shares]
                return [time for times in ray.get(timing, timeout=_TIMING_SECONDS) for time in times]
            self.close()
            self._timers = []
        return super().time_kernels(kernels)

    def _start(self) -> None:
        if not self._has_started:
            actor = ray.remote(_Worker).options(num_cpus=self._threads, memory=self._memory)
            workers = [actor.remote(self._target, self._threads) for _ in range(self.size)]
            self._starting = {worker.place.remote(): worker for worker in workers}
        self._has_started = True

    def _admit(self) -> None:
        """Takes in the workers that have started since."""
        if not self._starting:
            return
        started, _ = ray.wait(list(self._starting), num_returns=len(self._starting), timeout=0)
        for place in started:
            worker = self._starting.pop(place)
            with suppress(RayError):
                self._ready[worker] = ray.get(place)

    def _is_short_of_workers(self) -> bool:
        """Whether this process does more good by taking a job than by handing out the next ones promptly."""
        ready = len(self._ready)
        return 2 * ready < self.size and ready * self._threads < torch.get_num_threads()

    def _stop_starting(self) -> None:
        while self._starting:
            ray.kill(self._starting.popitem()[1])

    def _drop(self, worker: Any) -> None:
        del self._ready[worker]
        ray.kill(worker)
