"""Starts Ray, and runs on it a search and its finish, or the policy that is applied."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import psutil
import torch

from automc.config import Config
from automc.controllers import check_controller
from automc.core import InputError, Policy
from automc.engine._applier import Applier
from automc.engine._bench import Bench
from automc.engine._dispatcher import Dispatcher
from automc.engine._explorer import Explorer
from automc.engine._finisher import Finisher
from automc.engine._hyperparameters import searched_hyperparameters
from automc.engine._orders import Placement, Planner
from automc.engine._placement import Node, place_finish, place_search
from automc.engine._schedule import ACTOR_START_SECONDS, Schedule
from automc.engine._storage import open_storage
from automc.runtimes import Stopwatch, check_target
from automc.store import RunFolder, read_artifact
from automc.tracking import Progress

RAY_START_SECONDS = 5.0


@contextmanager
def reaching_the_target(config: Config, uses_cluster: bool) -> Iterator[Stopwatch]:
    """Joins the cluster, if there is one, and refuses at once what it or this machine cannot do."""
    target = config.target
    check_target(target)
    # A caller who has connected to a cluster already gets that one.
    joins = config.cluster.address or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    if not uses_cluster:
        yield Stopwatch(target)
    elif not joins:
        if target.resource:
            raise InputError("target.resource names a node of a cluster, but cluster.address is not set")
        here = Node(os.cpu_count() or 1, torch.cuda.device_count(), psutil.virtual_memory().available)
        place_search(config, [here])
        yield Stopwatch(target)
    else:
        # Ray takes seconds to import, which bad input and a finished run need not wait for.
        from automc.engine._cluster import connect, live_nodes
        from automc.engine._pinned import PinnedStopwatch

        with connect(config.cluster.address):
            place_search(config, live_nodes())
            yield PinnedStopwatch.of(target) if target.resource else Stopwatch(target)


def check_plan(config: Config) -> list[Policy]:
    """Refuses what cannot be run. Returns the policies of `search.start_from`, the best first."""
    with open_storage(config.cluster.storage, config.output / "probe"):
        pass
    check_controller(config.search.controller)
    if config.search.start_from is None:
        return []
    path = config.search.start_from
    summary = RunFolder(path).summary() if path.is_dir() else None
    if summary is None or summary.best is None:
        raise InputError(f"search.start_from: {path} is not the folder of a search that has a result")
    return [read_artifact(path / entry.path).policy for entry in (summary.best, *summary.front)]


def run_phases(schedule: Schedule, earlier: list[Policy], stopwatch: Stopwatch, progress: Progress) -> None:
    workload, ledger = schedule.survey.workload, schedule.ledger
    if (schedule.trials_left() <= 0 and not ledger.checkpoint) or not _has_time(schedule, RAY_START_SECONDS):
        return
    progress.phase("Starting Ray")
    with _on_ray(schedule, stopwatch) as run:
        finishing = _place(place_finish, schedule, workload.task.own_training is not None)
        searching = _place(place_search, schedule, workload.trial_bytes)
        ledger.clock.enter("search")
        cores = finishing.threads * max(finishing.train_workers, 1)
        explorer = Explorer(schedule, searching, searched_hyperparameters(workload), earlier, cores)
        if not ledger.checkpoint and not explorer.finished():
            progress.phase("Searching")
            # Trials that wait for busy nodes must leave the finish some time.
            run(explorer, searching, (schedule.exploring_seconds_left(extended=True) + schedule.seconds_left()) / 2)

        ledger.clock.enter("finish")
        while schedule.has_finish and ledger.best and _has_time(schedule):
            finishing = _place(place_finish, schedule, workload.task.own_training is not None)
            if (finisher := Finisher(schedule, finishing, explorer.best_hyperparameters())).finished():
                break
            progress.phase("Fine-tuning the most promising policy")
            if run(finisher, finishing, schedule.seconds_to_finish(finishing)):
                break


def run_applied(schedule: Schedule, policy: Policy, stopwatch: Stopwatch, progress: Progress) -> None:
    workload = schedule.survey.workload
    schedule.ledger.clock.enter("finish")
    progress.phase("Applying the policy")
    if schedule.config.train.epochs == 0:
        # Ray would take longer to start than this takes.
        here = Placement(1, schedule.cores_here)
        if not (applier := Applier(schedule, here, policy)).finished():
            *_, outcome = Bench(workload, here, stopwatch).attempt(applier.next_order())
            applier.learn(outcome)
    elif _has_time(schedule, RAY_START_SECONDS):
        with _on_ray(schedule, stopwatch) as run:
            while _has_time(schedule):
                placement = _place(place_finish, schedule, workload.task.own_training is not None)
                if run(Applier(schedule, placement, policy), placement, schedule.seconds_to_finish(placement)):
                    break


def _has_time(schedule: Schedule, first: float = 0.0) -> bool:
    """A checkpoint is made into a model however late it is."""
    return schedule.ledger.checkpoint is not None or schedule.seconds_left() > first + ACTOR_START_SECONDS


@contextmanager
def _on_ray(schedule: Schedule, stopwatch: Stopwatch) -> Iterator[Callable[[Planner, Placement, float], bool]]:
    """Yields a function that runs a phase. It returns False if the nodes that the phase needs were lost."""
    from automc.engine._cluster import connect
    from automc.engine._shared import SharedWorkload
    from automc.engine._tune import run_phase

    cluster = schedule.config.cluster
    with connect(cluster.address) as scratch, open_storage(cluster.storage, schedule.config.output) as store:
        shared = SharedWorkload(schedule.survey.workload, stopwatch, store)

        def run(planner: Planner, placement: Placement, seconds: float) -> bool:
            dispatcher = Dispatcher(planner, schedule.ledger.save, partial(schedule.timeout, placement))
            spared = schedule.config.target.resource is not None
            if not (
                whole := run_phase(dispatcher, shared, placement, seconds + schedule.grace_seconds, scratch, spared)
            ):
                schedule.ledger.offer_checkpoint_again()
            return whole

        yield run


def _place(place: Callable[..., Placement], schedule: Schedule, *arguments: Any) -> Placement:
    """On what other jobs leave free; failing that, in the queue for all of it; failing that, on what is left of it."""
    from automc.engine._cluster import free_nodes, live_nodes

    config = schedule.config
    for nodes in (free_nodes, live_nodes) if config.cluster.address else (live_nodes,):
        with suppress(InputError):
            return place(config, nodes(), *arguments)
    # Nodes have been lost since the request was checked.
    return place(
        config.fixed({"train.workers": "auto"}) if config.cluster.address else config, live_nodes(), *arguments
    )
