"""Runs on Ray a search and its long fine-tune, or the policy that is applied."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from automc.config import Config
from automc.core import InputError, Policy
from automc.engine.cluster._broadcast import AnyWorkload, SharedWorkload
from automc.engine.cluster._connection import connect, free_nodes, gpu_warnings, live_nodes
from automc.engine.cluster._dispatcher import Dispatcher
from automc.engine.cluster._placement import Node, place_finish, place_rounds, place_search
from automc.engine.cluster._storage import open_storage
from automc.engine.cluster._tune import run_phase
from automc.engine.planning import (
    FineTunePlanner,
    FixedPolicyPlanner,
    ModelProfile,
    Placement,
    Planner,
    SearchPlanner,
    TimeBudget,
    TypeFineTunePlanner,
    TypeProfile,
    TypeSearchPlanner,
    will_train,
)
from automc.engine.results._recorder import RunRecorder
from automc.runtimes import LatencyTimer
from automc.tracking import Progress

_Place = Callable[[Config, list[Node]], Placement]


class Phases:
    """The phases of one run, on a cluster that has been sent its workload."""

    def __init__(
        self, shared: SharedWorkload, budget: TimeBudget, recorder: RunRecorder, scratch: Path, alone: bool
    ) -> None:
        """`alone` is whether a fine-tune must run on one worker."""
        self._shared, self._budget, self._recorder = shared, budget, recorder
        self._scratch, self._alone = scratch, alone

    def search(self, profile: ModelProfile, earlier: Sequence[Policy], trial_bytes: int, progress: Progress) -> None:
        budget, searching = self._budget, self._place(partial(place_search, trial_bytes=trial_bytes))
        budget.clock.enter("search")
        rounds = partial(place_rounds, alone=self._alone, useful_cores=budget.useful_cores, trial_bytes=trial_bytes)
        planner = SearchPlanner(profile, budget, searching, budget.training_cores(self._place(rounds)), earlier)
        self._explore(planner, searching, progress)
        if budget.has_finish and not planner.only_fails:
            hyperparameters = planner.best_hyperparameters()
            self._finish(lambda on: FineTunePlanner(profile, budget, on, hyperparameters), progress, rounds)

    def search_types(
        self, profile: TypeProfile, earlier: Sequence[Policy], trial_bytes: int, progress: Progress
    ) -> None:
        budget = self._budget
        # These trials never train, so they take no GPU.
        searching = self._place(
            lambda config, nodes: place_search(config.fixed({"train.epochs": 0}), nodes, trial_bytes)
        )
        budget.clock.enter("search")
        planner = TypeSearchPlanner(profile, budget, earlier)
        self._explore(planner, searching, progress)
        if will_train(budget) and not planner.only_fails:
            self._finish(lambda on: TypeFineTunePlanner(profile, budget, on, planner.best_weights()), progress)

    def _explore(self, planner: Planner, placement: Placement, progress: Progress) -> None:
        budget = self._budget
        if not budget.history.checkpoint and not planner.finished():
            progress.phase("Searching")
            # Trials that wait for busy nodes must leave the long fine-tune some time.
            self._run(planner, placement, (budget.exploring_seconds_left(extended=True) + budget.seconds_left()) / 2)
        budget.clock.enter("finish")

    def _finish(self, plan: Callable[[Placement], Planner], progress: Progress, place: _Place | None = None) -> None:
        budget = self._budget
        while budget.history.best and budget.has_time_for_a_phase(ray_is_running=True):
            placement = self._place(place) if place else self._finishing()
            fine_tuning = plan(placement)
            if fine_tuning.finished():
                return
            progress.phase("Fine-tuning the most promising policy")
            if self._run(fine_tuning, placement, budget.seconds_to_finish(placement)):
                return

    def apply(self, policy: Policy) -> None:
        budget = self._budget
        while budget.has_time_for_a_phase(ray_is_running=True):
            placement = self._finishing()
            if self._run(FixedPolicyPlanner(budget, placement, policy), placement, budget.seconds_to_finish(placement)):
                return

    def _run(self, planner: Planner, placement: Placement, seconds: float) -> bool:
        """False if the nodes that the phase needs were lost, so that it must be placed again."""
        budget = self._budget
        dispatcher = Dispatcher(planner, self._recorder, partial(budget.timeout, placement))
        spare_others = budget.config.target.resource is not None
        if run_phase(dispatcher, self._shared, placement, seconds + budget.grace_seconds, self._scratch, spare_others):
            return True
        self._recorder.offer_checkpoint_again()
        return False

    def _finishing(self) -> Placement:
        return self._place(partial(place_finish, alone=self._alone))

    def _place(self, place: _Place) -> Placement:
        """A placement on what other jobs leave free; else in the queue for all the nodes; else on those that remain."""
        config = self._budget.config
        if config.cluster.address is None:
            return place(config, live_nodes())
        for nodes in (free_nodes, live_nodes):
            with suppress(InputError):
                return place(config, nodes())
        # Nodes have been lost since the request was checked.
        return place(config.fixed({"train.workers": "auto"}), live_nodes())


@contextmanager
def on_ray(workload: AnyWorkload, budget: TimeBudget, recorder: RunRecorder, timer: LatencyTimer) -> Iterator[Phases]:
    config = workload.config
    with connect(config.cluster.address) as scratch, open_storage(config.cluster.storage, config.output) as store:
        recorder.warn(*gpu_warnings(config))
        shared = SharedWorkload(workload, timer, store)
        yield Phases(shared, budget, recorder, scratch, alone=workload.trains_alone)
