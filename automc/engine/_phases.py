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
from automc.engine._hyperparameters import searched_hyperparameters
from automc.engine.cluster._dispatcher import Dispatcher
from automc.engine.cluster._placement import Node, place_finish, place_search
from automc.engine.cluster._storage import open_storage
from automc.engine.planning._fine_tune_planner import FineTunePlanner
from automc.engine.planning._fixed_policy_planner import FixedPolicyPlanner
from automc.engine.planning._requests import Placement, Planner
from automc.engine.planning._search_planner import SearchPlanner
from automc.engine.planning._time_budget import ACTOR_START_SECONDS, TimeBudget
from automc.engine.trial._runner import TrialRunner
from automc.runtimes import LatencyTimer, check_target
from automc.store import RunFolder, read_artifact
from automc.tracking import Progress

RAY_START_SECONDS = 5.0


@contextmanager
def reaching_the_target(config: Config, uses_cluster: bool) -> Iterator[LatencyTimer]:
    """Joins the cluster, if there is one, and refuses at once what it or this machine cannot do."""
    target = config.target
    check_target(target)
    # A caller who has connected to a cluster already gets that one.
    joins = config.cluster.address or ("ray" in sys.modules and sys.modules["ray"].is_initialized())
    if not uses_cluster:
        yield LatencyTimer(target)
    elif not joins:
        if target.resource:
            raise InputError("target.resource names a node of a cluster, but cluster.address is not set")
        here = Node(os.cpu_count() or 1, torch.cuda.device_count(), psutil.virtual_memory().available)
        place_search(config, [here])
        yield LatencyTimer(target)
    else:
        # Ray takes seconds to import, which bad input and a finished run need not wait for.
        from automc.engine.cluster._connection import connect, live_nodes
        from automc.engine.cluster._remote_timer import RemoteLatencyTimer

        with connect(config.cluster.address):
            place_search(config, live_nodes())
            yield RemoteLatencyTimer.of(target) if target.resource else LatencyTimer(target)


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


def run_phases(schedule: TimeBudget, earlier: list[Policy], timer: LatencyTimer, progress: Progress) -> None:
    workload, ledger = schedule.survey.workload, schedule.ledger
    if (schedule.trials_left() <= 0 and not ledger.checkpoint) or not _has_time(schedule, RAY_START_SECONDS):
        return
    progress.phase("Starting Ray")
    with _on_ray(schedule, timer) as run:
        finishing = _place(place_finish, schedule, workload.task.own_training is not None)
        searching = _place(place_search, schedule, workload.trial_bytes)
        ledger.clock.enter("search")
        cores = finishing.threads * max(finishing.train_workers, 1)
        explorer = SearchPlanner(schedule, searching, searched_hyperparameters(workload), earlier, cores)
        if not ledger.checkpoint and not explorer.finished():
            progress.phase("Searching")
            # Trials that wait for busy nodes must leave the finish some time.
            run(explorer, searching, (schedule.exploring_seconds_left(extended=True) + schedule.seconds_left()) / 2)

        ledger.clock.enter("finish")
        while schedule.has_finish and ledger.best and _has_time(schedule):
            finishing = _place(place_finish, schedule, workload.task.own_training is not None)
            if (finisher := FineTunePlanner(schedule, finishing, explorer.best_hyperparameters())).finished():
                break
            progress.phase("Fine-tuning the most promising policy")
            if run(finisher, finishing, schedule.seconds_to_finish(finishing)):
                break


def run_applied(schedule: TimeBudget, policy: Policy, timer: LatencyTimer, progress: Progress) -> None:
    workload = schedule.survey.workload
    schedule.ledger.clock.enter("finish")
    progress.phase("Applying the policy")
    if schedule.config.train.epochs == 0:
        # Ray would take longer to start than this takes.
        here = Placement(1, schedule.cores_here)
        if not (applier := FixedPolicyPlanner(schedule, here, policy)).finished():
            *_, outcome = TrialRunner(workload, here, timer).attempt(applier.next_order())
            applier.learn(outcome)
    elif _has_time(schedule, RAY_START_SECONDS):
        with _on_ray(schedule, timer) as run:
            while _has_time(schedule):
                placement = _place(place_finish, schedule, workload.task.own_training is not None)
                if run(
                    FixedPolicyPlanner(schedule, placement, policy), placement, schedule.seconds_to_finish(placement)
                ):
                    break


def _has_time(schedule: TimeBudget, first: float = 0.0) -> bool:
    """A checkpoint is made into a model however late it is."""
    return schedule.ledger.checkpoint is not None or schedule.seconds_left() > first + ACTOR_START_SECONDS


@contextmanager
def _on_ray(schedule: TimeBudget, timer: LatencyTimer) -> Iterator[Callable[[Planner, Placement, float], bool]]:
    """Yields a function that runs a phase. It returns False if the nodes that the phase needs were lost."""
    from automc.engine.cluster._broadcast import SharedWorkload
    from automc.engine.cluster._connection import connect
    from automc.engine.cluster._tune import run_phase

    cluster = schedule.config.cluster
    with connect(cluster.address) as scratch, open_storage(cluster.storage, schedule.config.output) as store:
        shared = SharedWorkload(schedule.survey.workload, timer, store)

        def run(planner: Planner, placement: Placement, seconds: float) -> bool:
            dispatcher = Dispatcher(planner, schedule.ledger.save, partial(schedule.timeout, placement))
            spared = schedule.config.target.resource is not None
            if not (
                whole := run_phase(dispatcher, shared, placement, seconds + schedule.grace_seconds, scratch, spared)
            ):
                schedule.ledger.offer_checkpoint_again()
            return whole

        yield run


def _place(place: Callable[..., Placement], schedule: TimeBudget, *arguments: Any) -> Placement:
    """On what other jobs leave free; failing that, in the queue for all of it; failing that, on what is left of it."""
    from automc.engine.cluster._connection import free_nodes, live_nodes

    config = schedule.config
    for nodes in (free_nodes, live_nodes) if config.cluster.address else (live_nodes,):
        with suppress(InputError):
            return place(config, nodes(), *arguments)
    # Nodes have been lost since the request was checked.
    return place(
        config.fixed({"train.workers": "auto"}) if config.cluster.address else config, live_nodes(), *arguments
    )
