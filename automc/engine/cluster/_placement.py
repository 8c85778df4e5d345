"""Shares a cluster's cores, GPUs and memory among trials."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from automc.config import Config
from automc.core import InputError
from automc.engine.planning import Placement

# Where the files run on a GPU: repairing and exporting them leaves it idle.
_TRIALS_ON_A_GPU = 4


@dataclass(frozen=True)
class Node:
    """What one machine of a cluster has."""

    cpus: int
    gpus: int
    memory: int


def place_search(config: Config, nodes: Sequence[Node], trial_bytes: int = 1) -> Placement:
    """Many trials at once, each as narrow as the timing of its file and the memory allow.

    Tune gives all trials of a phase the same resources, so they get a GPU only if each of them uses it.
    """
    for_training, on_gpus = _usable(config, nodes)
    workers, threads = _train_workers(config, 1, for_training, on_gpus), config.target.threads
    all_train = config.train.epochs != "auto" or config.space is None
    gpus = 0.0
    if on_gpus and (all_train or config.target.runtime.lower().startswith(("cuda", "tensorrt"))):
        gpus = 1.0 if workers or all_train else 1 / _TRIALS_ON_A_GPU
    nodes = for_training if gpus else [node for node in nodes if node.cpus]
    if threads > (most := max(node.cpus for node in nodes)):
        raise InputError(f"target.threads is {threads}, but no node has more than {most} CPUs")
    memory = _reserved_memory(config, nodes, trial_bytes)
    slots = _slots(nodes, threads, gpus, memory)
    parallel = _at_once(config, max(sum(slots) // max(workers, 1), 1))
    if memory and not workers and not gpus:
        # Where memory leaves cores without a trial, the trials that fit share them.
        threads = _cores_for_a_slot(nodes, slots)
    return Placement(parallel, 1 if workers else threads, workers, gpus, memory)


def place_finish(config: Config, nodes: Sequence[Node], alone: bool) -> Placement:
    """One trial, on every core and GPU; or, if it must train `alone`, on those of one worker."""
    nodes, on_gpus = _usable(config, nodes)
    everywhere = sum(min(node.gpus, node.cpus) for node in nodes) if on_gpus else len(nodes)
    workers = _train_workers(config, 1 if alone else everywhere, nodes, on_gpus)
    sizes = range(1, max(node.cpus for node in nodes) + 1)
    threads = max(each for each in sizes if _room(nodes, each, on_gpus) >= max(workers, 1))
    return Placement(1, threads, workers, 1.0 if on_gpus else 0.0)


def place_rounds(config: Config, nodes: Sequence[Node], alone: bool, useful_cores: int, trial_bytes: int) -> Placement:
    """Places fine-tuning rounds as `place_finish` does, but side by side if one cannot use all the cores."""
    whole = place_finish(config, nodes, alone)
    if whole.gpus or config.train.workers != "auto" or config.train.backend == "ray":
        return whole
    nodes = [node for node in nodes if node.cpus]
    threads = min(useful_cores, max(node.cpus for node in nodes))
    # Ray Train takes long to start and must exchange gradients, so one node is worth half the cores on several.
    if not alone and 2 * threads < useful_cores:
        workers = ceil(useful_cores / whole.threads)
        parallel = _at_once(config, whole.train_workers // workers)
        return Placement(parallel, whole.threads, workers) if parallel > 1 else whole
    memory = _reserved_memory(config, nodes, trial_bytes)
    slots = _slots(nodes, threads, 0.0, memory)
    parallel = _at_once(config, sum(slots))
    if parallel < 2:
        return whole
    return Placement(parallel, _cores_for_a_slot(nodes, slots), memory=memory)


def _reserved_memory(config: Config, nodes: Sequence[Node], trial_bytes: int) -> int:
    """The bytes that each trial reserves. It is 0 where the user has set how many run at once."""
    if config.search.parallel != "auto":
        return 0
    return min(trial_bytes, *(node.memory for node in nodes))


def _slots(nodes: Sequence[Node], threads: int, gpus: float, memory: int = 0) -> list[int]:
    """How many workers with these needs fit on each node."""
    slots = []
    for node in nodes:
        needs = ((node.cpus, threads), (node.gpus, gpus), (node.memory, memory))
        slots.append(min(int(has // needed) for has, needed in needs if needed))
    return slots


def _cores_for_a_slot(nodes: Sequence[Node], slots: Sequence[int]) -> int:
    """The most cores that every slot can have."""
    return min(node.cpus // count for node, count in zip(nodes, slots, strict=True) if count)


def _at_once(config: Config, room: int) -> int:
    return room if config.search.parallel == "auto" else min(config.search.parallel, room)


def _usable(config: Config, nodes: Sequence[Node]) -> tuple[list[Node], bool]:
    """The nodes that trials can run on, and whether they train on GPUs."""
    nodes, settings = [node for node in nodes if node.cpus], config.train
    if not nodes:
        raise InputError("No node of the cluster has a CPU for trials")
    with_gpus = [node for node in nodes if node.gpus]
    if settings.device == "cuda" and not with_gpus:
        raise InputError("train.device is cuda, but there is no GPU on which torch can start CUDA")
    return (with_gpus, True) if with_gpus and settings.device != "cpu" and settings.epochs != 0 else (nodes, False)


def _room(nodes: Sequence[Node], threads: int, on_gpus: bool) -> int:
    return sum(_slots(nodes, threads, 1.0 if on_gpus else 0.0))


def _train_workers(config: Config, default: int, nodes: Sequence[Node], on_gpus: bool) -> int:
    settings = config.train
    workers = default if settings.workers == "auto" else settings.workers
    if workers > (room := _room(nodes, 1, on_gpus)):
        kind = "GPUs with a CPU each; train.device=cpu does without them" if on_gpus else "CPUs"
        raise InputError(f"train.workers is {workers}, but there are only {room} {kind}")
    on_ray = settings.backend == "ray" or (settings.backend == "auto" and workers > 1)
    return workers if on_ray and settings.epochs != 0 else 0
