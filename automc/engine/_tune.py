"""Runs one phase of the search on Ray Tune: a planner's orders go out to reused actors, and outcomes come back."""

import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar

import cloudpickle
import ray
import torch
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from automc.engine._bench import Bench
from automc.engine._orders import Order, Outcome, Placement, Planner
from automc.engine._workload import Workload

T = TypeVar("T")


@dataclass(repr=False)
class _Parcel(Generic[T]):
    """Tune keeps every config and result for as long as it runs. A parcel can be emptied once it has arrived."""

    content: T | None


class SharedWorkload:
    """The workload in Ray's object store, from which each node reads its arrays without a copy."""

    def __init__(self, workload: Workload) -> None:
        # Ray's own pickler does not know which of the user's modules must travel by value.
        buffers: list[pickle.PickleBuffer] = []
        self._parts = ray.put((cloudpickle.dumps(workload, protocol=5, buffer_callback=buffers.append), buffers))

    def fetch(self) -> Workload:
        pickled, buffers = ray.get(self._parts)
        return pickle.loads(pickled, buffers=buffers)


def run_phase(planner: Planner, workload: SharedWorkload, placement: Placement, seconds: float, scratch: Path) -> None:
    """Trials that are still running after `seconds` are stopped."""
    # A trial that starts Ray Train workers must leave them the cores.
    resources = {"memory": 1} if placement.train_workers else {"CPU": placement.threads}
    trainable = tune.with_parameters(_Trainable, workload=workload, placement=placement)
    dispatcher = _Dispatcher(planner)
    tune.Tuner(
        tune.with_resources(trainable, tune.PlacementGroupFactory([resources])),
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(dispatcher, placement.parallel),
            scheduler=_Scheduler(dispatcher),
            num_samples=-1,
            reuse_actors=True,
            time_budget_s=max(seconds, 0.1),
        ),
        run_config=tune.RunConfig(
            storage_path=str(scratch),
            verbose=0,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
    if dispatcher.error:
        raise dispatcher.error
    # Not after an interruption: what is not logged is tried again on resume.
    dispatcher.stop_the_rest()


class _Trainable(tune.Trainable):
    def setup(self, config: dict[str, Any], workload: SharedWorkload, placement: Placement) -> None:
        torch.set_num_threads(placement.threads)
        self._bench = Bench(workload.fetch(), placement)
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self._steps = self._bench.attempt(config["order"].content)
        return True

    def step(self) -> dict[str, Any]:
        return {"outcome": _Parcel(next(self._steps))}


class _Dispatcher:
    """Keeps track of the running trials. An error of the planner's waits until Tune has wound down."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self.running: dict[str, tuple[_Parcel[Order], Outcome]] = {}
        self.error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Tune pickles its arguments for `Tuner.restore`, which is never used: the trial log is the record.
        return tuple, ()

    def suggest(self, key: str) -> dict[str, Any] | str | None:
        try:
            order = None if self.error or self._planner.finished() else self._planner.next_order()
            if order is None:
                return Searcher.FINISHED if self.error or self._planner.finished() else None
        except Exception as error:
            self.error = error
            return Searcher.FINISHED
        self.running[key] = _Parcel(order), Outcome(order.trial)
        return {"order": self.running[key][0]}

    def goes_on(self, key: str, outcome: Outcome) -> bool:
        self.running[key] = self.running[key][0], outcome
        try:
            if not outcome.final and not self.error and self._planner.promising(outcome.trial):
                return True
            self.end(key)
        except Exception as error:
            self.error = self.error or error
        return False

    def end(self, key: str, error: str | None = None) -> None:
        if key in self.running:
            parcel, outcome = self.running.pop(key)
            parcel.content = None
            self._planner.learn(Outcome(replace(outcome.trial, status="failed", error=error)) if error else outcome)

    def stop_the_rest(self) -> None:
        for key in list(self.running):
            self.end(key)


class _Searcher(Searcher):
    def __init__(self, dispatcher: _Dispatcher, parallel: int) -> None:
        super().__init__()
        self._dispatcher, self._parallel = dispatcher, parallel

    def suggest(self, trial_id: str) -> dict[str, Any] | str | None:
        return self._dispatcher.suggest(trial_id) if len(self._dispatcher.running) < self._parallel else None

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def save(self, checkpoint_path: str) -> None:
        pass


class _Scheduler(FIFOScheduler):
    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        outcome, result["outcome"].content = result["outcome"].content, None
        return self.CONTINUE if self._dispatcher.goes_on(trial.trial_id, outcome) else self.STOP

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        try:
            cause = Path(trial.error_file).read_text().strip().rpartition("\n")[2] if trial.error_file else ""
            self._dispatcher.end(trial.trial_id, f"Its worker died. {cause}")
        except Exception as error:
            self._dispatcher.error = error
