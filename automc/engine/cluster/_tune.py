"""Runs one phase of the search on Ray Tune: a planner's requests go out to the workers, and reports come back.

A worker is a Tune trial that takes one request after another, since starting and ending a Tune trial costs the driver
more than all else that it does for a request.
"""

import gc
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from time import monotonic, sleep
from typing import Any, Self

import ray
import torch
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher
from threadpoolctl import threadpool_limits

from automc.engine.cluster._broadcast import SharedWorkload
from automc.engine.cluster._cleanup import environment
from automc.engine.cluster._dispatcher import Dispatcher
from automc.engine.planning import Placement
from automc.engine.trial._runner import Assignment, ReportingRunner, TrialReport, TrialRunner
from automc.engine.trial.language._runner import LanguageTrialRunner
from automc.engine.trial.language._workload import LanguageWorkload

_POLL_SECONDS, _IDLE_SECONDS = 5.0, 1.0


def run_phase(
    dispatcher: Dispatcher,
    shared: SharedWorkload,
    placement: Placement,
    seconds: float,
    scratch: Path,
    spare_others: bool,
) -> bool:
    """Trials that are still running after `seconds` are stopped. Returns False if no node could hold a trial any more.

    With `spare_others`, a node without CPUs gets no work at all.
    """
    trainable, resources = (
        tune.with_parameters(_Trainable, shared=shared, placement=placement),
        _resources(placement, spare_others),
    )
    tuner = tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([resources])),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(dispatcher, placement.parallel),
            scheduler=_Scheduler(dispatcher),
            num_samples=-1,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            storage_path=str(scratch),
            verbose=0,
            stop=(watchdog := _Watchdog(dispatcher, seconds, resources)),
            callbacks=[watchdog],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    )
    with (
        # A custom searcher otherwise gets one pending trial, and its actors start one after another.
        environment({"TUNE_MAX_PENDING_TRIALS_PG": str(placement.parallel)}),
        # The planner's matrices are small, and BLAS threads would spin on the cores that the trials hold.
        threadpool_limits(1, "blas"),
    ):
        tuner.fit()
    if dispatcher.error:
        raise dispatcher.error
    return watchdog.has_room


def _resources(placement: Placement, spare_others: bool) -> dict[str, float]:
    if not placement.train_workers:
        wanted = {"CPU": placement.threads, "GPU": placement.gpus, "memory": placement.memory}
        return {name: amount for name, amount in wanted.items() if amount}
    # A trial that starts Ray Train workers must leave them the cores. Beside the driver, it outlives their nodes.
    here = {f"node:{ray.util.get_node_ip_address()}": 0.001}
    return here if placement.parallel == 1 or spare_others else {"memory": 1}


@dataclass(repr=False)
class OneShotRef:
    """A reference that is emptied on arrival. Tune keeps each trial's last result, and writes them all at the end."""

    report: TrialReport | None

    def take(self) -> TrialReport | None:
        report, self.report = self.report, None
        return report

    def __deepcopy__(self, memo: object) -> Self:
        # Tune copies a result, and the copy would stay full.
        return self


class _Trainable(tune.Trainable):
    """A worker that runs one trial after another."""

    def setup(self, config: dict[str, Any], shared: SharedWorkload, placement: Placement) -> None:
        # The first export would spend seconds on this import, and the planner would expect that of every trial.
        import_module("torch._dynamo")
        # Collections of garbage then skip the libraries.
        gc.freeze()
        torch.set_num_threads(placement.threads)
        workload = shared.fetch()
        self._runner: ReportingRunner
        if isinstance(workload, LanguageWorkload):
            self._runner = LanguageTrialRunner(workload, placement, shared.timer(workload))
        else:
            self._runner = TrialRunner(workload, placement, shared.timer(workload), shared.fetch)
        self._steps: Iterator[TrialReport] = iter(())

    def reset_config(self, config: dict[str, Any]) -> bool:
        self._steps = iter(())
        return True

    def assign(self, assignment: Assignment | None) -> None:
        """Starts an assignment, or with None idles for a step."""
        self._steps = self._runner.run(assignment) if assignment else iter(())

    def step(self) -> dict[str, Any]:
        report = next(self._steps, None)
        if report is None:
            sleep(_IDLE_SECONDS)
        return {"report": OneShotRef(report)}


def _assign_next(dispatcher: Dispatcher, trial: Any) -> bool:
    """False if this worker is no longer needed."""
    assignment = dispatcher.start(trial.trial_id)
    if trial.trial_id not in dispatcher.workers:
        return False
    # An actor runs one caller's tasks in order, so this comes before Tune's next step.
    trial.temporary_state.ray_actor.assign.remote(assignment)
    return True


class _Searcher(Searcher):
    """Has Tune start another worker, while there is room and a request for one."""

    def __init__(self, dispatcher: Dispatcher, parallel: int) -> None:
        super().__init__()
        self._dispatcher, self._parallel = dispatcher, parallel

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        dispatcher = self._dispatcher
        if len(dispatcher.workers) < self._parallel and dispatcher.add_worker(trial_id):
            return {}
        return Searcher.FINISHED if dispatcher.finished or dispatcher.error else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(FIFOScheduler):
    """Stops a trial where the planner says so, and gives its worker the next."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if self._dispatcher.goes_on(trial.trial_id, result["report"].take()) or _assign_next(self._dispatcher, trial):
            return self.CONTINUE
        return self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._dispatcher.lose_worker(trial.trial_id, _cause_of_death(trial))


def _cause_of_death(trial: Any) -> str:
    path = Path(trial.error_file or "")
    text = path.read_text().strip() if path.is_file() else ""
    if "OutOfMemoryError" in text or "low on memory" in text:
        return "Its node ran out of memory. Lower search.parallel, or set train.accumulate or train.recompute."
    if "node has died" in text or "node was terminated" in text:
        return "Its node was lost."
    if "SYSTEM_ERROR" in text:
        return "Its worker died: it crashed, or was killed, as for taking too much memory."
    last_line = text.rpartition("\n")[2]
    return f"Its worker died. {last_line}"


class _Watchdog(tune.Callback, tune.Stopper):
    """Kills the actor of a trial that hangs or is out of time. Asked to stop, it would first finish its step."""

    def __init__(self, dispatcher: Dispatcher, seconds: float, resources: dict[str, float]) -> None:
        self._dispatcher, self._end = dispatcher, monotonic() + seconds
        self._actors: dict[str, Any] = {}
        self._resources, self._polled, self.has_room = resources, monotonic(), True

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
        self._actors = {key: actor for key, actor in self._actors.items() if key in self._dispatcher.workers}
        self._actors[trial.trial_id] = trial.temporary_state.ray_actor
        _assign_next(self._dispatcher, trial)

    def stop_all(self) -> bool:
        dispatcher = self._dispatcher
        if monotonic() > self._polled + _POLL_SECONDS:
            nodes, self._polled = [node["Resources"] for node in ray.nodes() if node["Alive"]], monotonic()
            self.has_room = any(
                all(node.get(key, 0) >= each for key, each in self._resources.items()) for node in nodes
            )
        over = monotonic() > self._end or dispatcher.error is not None or not self.has_room
        # Workers that are still starting are not waited for.
        over = over or dispatcher.finished
        if not over:
            for key in dispatcher.hung():
                seconds = dispatcher.running[key].timeout
                dispatcher.lose_worker(key, f"It hung: it showed no progress for {seconds:.0f} s. See search.timeout.")
                ray.kill(self._actors.pop(key))
            return False
        for key in dispatcher.running:
            ray.kill(self._actors.pop(key))
        dispatcher.stop()
        return True
