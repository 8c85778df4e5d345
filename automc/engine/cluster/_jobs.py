"""Spreads independent jobs over the cluster's cores, or its GPUs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import ray
import torch

from automc.config import Config
from automc.engine.cluster._connection import live_nodes
from automc.engine.cluster._placement import Node

Job = TypeVar("Job")
Result = TypeVar("Result")

# One driver prepares the jobs, and cannot feed more than this.
_MOST_AT_ONCE = 32


def spread_jobs(
    run: Callable[[Job, Config, str], Result], config: Config, job_bytes: int, jobs: Iterable[Job]
) -> Iterator[Result]:
    """Runs jobs on the cluster's nodes, and yields the results as they end.

    `run` is told its device. Jobs are made only as there is room for them.
    """
    nodes = [node for node in live_nodes() if node.cpus]
    with_gpus = [node for node in nodes if node.gpus and config.train.device != "cpu"]
    at_once, threads, memory = share_nodes(with_gpus or nodes, job_bytes)
    # CUDA keeps a process on the first GPU that it was given, so where a node has several, each job gets a new process.
    calls = 1 if any(node.gpus > 1 for node in with_gpus) else 0
    remote = ray.remote(num_cpus=threads, num_gpus=1 if with_gpus else 0, memory=memory, max_calls=calls)(_on_a_worker)
    running: list[Any] = []
    for job in jobs:
        running.append(remote.remote(run, job, config, threads, "cuda" if with_gpus else "cpu"))
        if len(running) >= at_once:
            (ended,), running = ray.wait(running)
            yield ray.get(ended)
    yield from map(ray.get, running)


def share_nodes(nodes: Sequence[Node], job_bytes: int) -> tuple[int, int, int]:
    """How many jobs run at once, and the threads and the memory of each. A node with GPUs runs one job on each."""
    memory = min(job_bytes, *(node.memory for node in nodes))
    slots = [min(node.cpus, node.memory // memory, node.gpus or node.cpus) for node in nodes]
    at_once = min(sum(slots), _MOST_AT_ONCE)
    threads = max(min(sum(node.cpus for node in nodes) // at_once, *(node.cpus for node in nodes)), 1)
    return at_once, threads, memory


def _on_a_worker(
    run: Callable[[Job, Config, str], Result], job: Job, config: Config, threads: int, device: str
) -> Result:
    torch.set_num_threads(threads)
    try:
        return run(job, config, device)
    finally:
        torch.cuda.empty_cache()  # The worker stays, idle, while trials use its GPU.
