"""Starts Ray, and runs on it a search and its finish, or the policy that is applied."""

import os
import sys

from automc.config import Config
from automc.controllers import check_controller
from automc.core import InputError, Policy
from automc.engine._applier import Applier
from automc.engine._bench import Bench
from automc.engine._explorer import Explorer
from automc.engine._finisher import Finisher
from automc.engine._hyperparameters import searched_hyperparameters
from automc.engine._orders import Placement
from automc.engine._placement import place_finish, place_search
from automc.engine._schedule import ACTOR_START_SECONDS, Schedule
from automc.store import RunFolder, read_artifact
from automc.tracking import Progress

RAY_START_SECONDS = 5.0


def check_plan(config: Config) -> list[Policy]:
    """Refuses what cannot be run. Returns the policies of `search.start_from`, the best first."""
    # A caller who has connected to a cluster already gets that one.
    if config.cluster.address is None and not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
        place_search(config, (os.cpu_count() or 1,), 0)
    check_controller(config.search.controller)
    if config.search.start_from is None:
        return []
    path = config.search.start_from
    summary = RunFolder(path).summary() if path.is_dir() else None
    if summary is None or summary.best is None:
        raise InputError(f"search.start_from: {path} is not the folder of a search that has a result")
    return [read_artifact(path / entry.path).policy for entry in (summary.best, *summary.front)]


def run_phases(schedule: Schedule, earlier: list[Policy], progress: Progress) -> None:
    config, workload, ledger = schedule.config, schedule.survey.workload, schedule.ledger
    if schedule.trials_left() <= 0 or schedule.seconds_left() < RAY_START_SECONDS + ACTOR_START_SECONDS:
        return
    # Ray takes seconds to import, which bad input and a finished run need not wait for.
    from automc.engine._cluster import connect
    from automc.engine._tune import SharedWorkload, run_phase

    progress.phase("Starting Ray")
    with connect(config.cluster.address) as cluster:
        searching = place_search(config, cluster.node_cpus, len(workload.baseline.file))
        finishing = place_finish(config, cluster.node_cpus)
        shared = SharedWorkload(workload)

        ledger.clock.enter("search")
        hyperparameters = searched_hyperparameters(workload)
        cores = finishing.threads * max(finishing.train_workers, 1)
        explorer = Explorer(schedule, searching, hyperparameters, earlier, cores)
        if not explorer.finished():
            progress.phase("Searching")
            # A trial that hangs must leave the finish some time.
            seconds = (schedule.exploring_seconds_left(extended=True) + schedule.seconds_left()) / 2
            run_phase(explorer, shared, searching, seconds + schedule.grace_seconds, cluster.scratch)

        ledger.clock.enter("finish")
        finisher = Finisher(schedule, finishing, explorer.best_hyperparameters())
        if ledger.best and schedule.seconds_left() > ACTOR_START_SECONDS and not finisher.finished():
            progress.phase("Fine-tuning the most promising policy")
            run_phase(finisher, shared, finishing, schedule.seconds_left() + schedule.grace_seconds, cluster.scratch)


def run_applied(schedule: Schedule, policy: Policy, progress: Progress) -> None:
    config, workload = schedule.config, schedule.survey.workload
    schedule.ledger.clock.enter("finish")
    progress.phase("Applying the policy")
    if config.train.epochs == 0:
        # Ray would take longer to start than this takes.
        here = Placement(1, schedule.cores_here)
        if not (applier := Applier(schedule, here, policy)).finished():
            *_, outcome = Bench(workload, here).attempt(applier.next_order())
            applier.learn(outcome)
    elif schedule.seconds_left() > RAY_START_SECONDS + ACTOR_START_SECONDS:
        from automc.engine._cluster import connect
        from automc.engine._tune import SharedWorkload, run_phase

        with connect(config.cluster.address) as cluster:
            placement = place_finish(config, cluster.node_cpus)
            seconds = schedule.seconds_left() + schedule.grace_seconds
            run_phase(
                Applier(schedule, placement, policy), SharedWorkload(workload), placement, seconds, cluster.scratch
            )
