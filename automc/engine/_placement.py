"""Shares a cluster's cores among trials."""

import psutil

from automc.config import Config
from automc.core import InputError
from automc.engine._orders import Placement

RAY_TRAIN_START_SECONDS = 25.0
"""Mostly imports, in Ray Train's controller and then in its workers."""

_WORKER_BYTES = 1.2e9
# The original, its file and sessions, the student, its gradients and the optimizer's state.
_MODEL_COPIES = 16


def place_search(config: Config, node_cpus: tuple[int, ...], model_bytes: int) -> Placement:
    """Many trials at once, each as narrow as the timing of its file allows."""
    workers, threads = _train_workers(config, 1, node_cpus), config.target.threads
    if threads > max(node_cpus):
        raise InputError(f"target.threads is {threads}, but no node has more than {max(node_cpus)} CPUs")
    room = max(sum(cpus // threads for cpus in node_cpus) // max(workers, 1), 1)
    if config.search.parallel == "auto":
        fitting = psutil.virtual_memory().available // (_WORKER_BYTES + _MODEL_COPIES * model_bytes)
        parallel = int(max(min(room, fitting * len(node_cpus)), 1))
    else:
        parallel = min(config.search.parallel, room)
    return Placement(parallel, 1 if workers else threads, workers)


def place_finish(config: Config, node_cpus: tuple[int, ...]) -> Placement:
    """One trial, on every core."""
    nodes = [cpus for cpus in node_cpus if cpus]
    workers = _train_workers(config, len(nodes), node_cpus)
    threads = max(each for each in range(1, max(nodes) + 1) if sum(cpus // each for cpus in nodes) >= workers)
    return Placement(1, threads, workers)


def _train_workers(config: Config, default: int, node_cpus: tuple[int, ...]) -> int:
    workers = default if config.train.workers == "auto" else config.train.workers
    if workers > sum(node_cpus):
        raise InputError(f"train.workers is {workers}, but there are only {sum(node_cpus)} CPUs")
    on_ray = config.train.backend == "ray" or (config.train.backend == "auto" and workers > 1)
    return workers if on_ray and config.train.epochs != 0 else 0
