"""Preparing and trials on a real Ray, against what one process does."""

import math
import os
import time
from dataclasses import replace

import pytest
import ray
import torch
from threadpoolctl import threadpool_info

from automc.config import load_config
from automc.core import Policy, UserObjects
from automc.engine.cluster._broadcast import SharedWorkload
from automc.engine.cluster._connection import connect, live_nodes
from automc.engine.cluster._dispatcher import Dispatcher
from automc.engine.cluster._ray_pool import RayPool
from automc.engine.cluster._tune import run_phase
from automc.engine.planning import Clock, Placement, TrialRequest
from automc.engine.prepare._pool import Pool
from automc.engine.prepare._profiling import Profiler
from automc.engine.trial._runner import Assignment, TrialReport
from automc.runtimes import LatencyTimer
from automc.tracking import Progress
from tests.engine import toy
from tests.engine.runs import trials_here
from tests.search_spaces.spaces import space_of


class CountingTimer(LatencyTimer):
    def __init__(self, target):
        super().__init__(target)
        self.timed_here, self.suffix = 0, ""

    def hardware(self):
        return super().hardware() + self.suffix

    def kernels(self, kernels):
        self.timed_here += len(kernels)
        return super().kernels(kernels)


@pytest.fixture(scope="module")
def scratch():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with connect(None) as folder:
        yield folder
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def workload(net, scratch):
    config = load_config({"train": {"epochs": 0}})
    return trials_here(config, UserObjects(model=net, data=toy.load()))[0]


def profiled(workload, pool, cache, monkeypatch, seconds=3600):
    monkeypatch.setenv("AUTOMC_CACHE", str(cache))
    clock = Clock(seconds, time.monotonic())
    profiler = Profiler([], clock, LatencyTimer(workload.config.target), Progress(None, clock.spent, cache))
    profiler.pool, space = pool, space_of(workload.structure, workload.config.space, ["latency_ms"])
    rankings = profiler.rankings(workload)
    sensitivities = profiler._sensitivities(replace(workload, rankings=rankings), space)
    kernels = [kernel for kernel, _ in profiler._latency_table(workload, space).kernels]
    return rankings, sensitivities, kernels, profiler.ran_out_of_time


def test_preparing_on_the_cluster_measures_what_one_process_does(workload, tmp_path, monkeypatch):
    target, driver = workload.config.target, os.getpid()
    timer = CountingTimer(target)
    # Two workers, however large the machine is.
    monkeypatch.setattr("automc.engine.cluster._ray_pool.share_nodes", lambda *_: (min(live_nodes()[0].cpus, 2), 1, 1))
    pool = RayPool(timer, target, 1)

    def processes(work=lambda *_: os.getpid()):
        return dict(pool.map(work, range(4), lambda: 600))

    assert processes()[0] == driver, "the driver works while the workers start"
    end = time.monotonic() + 300
    while len(set(processes().values()) - {driver}) < pool.size and time.monotonic() < end:
        time.sleep(0.5)
    assert driver not in processes().values()

    local = profiled(workload, Pool(LatencyTimer(target)), tmp_path / "local", monkeypatch)
    assert profiled(workload, pool, tmp_path / "spread", monkeypatch) == local
    assert (local[1].complete, timer.timed_here) == (True, 0)
    # With no time, only the cache can give the same.
    assert profiled(workload, pool, tmp_path / "spread", monkeypatch, seconds=0) == local
    rankings, sensitivities, _, ran_out_of_time = profiled(workload, pool, tmp_path / "late", monkeypatch, seconds=0)
    assert (list(rankings["reconstruct"]), sensitivities.complete, ran_out_of_time) == (
        list(workload.structure.groups),
        False,
        True,
    )

    timer.suffix = ", unlike any worker's"
    profiled(workload, pool, tmp_path / "unlike", monkeypatch)
    assert timer.timed_here == len(local[2])

    after_deaths = processes(lambda *_: driver if os.getpid() == driver else os._exit(1))
    assert after_deaths == dict.fromkeys(range(4), driver)
    pool.close()


class Script:
    """A planner of so many trials of the untouched model, and their recorder."""

    def __init__(self, count):
        self.numbers, self.told, self.wanted_at_first = list(range(count)), [], None

    def finished(self):
        return not self.numbers

    def ask(self):
        return TrialRequest(self.numbers.pop(0), "repaired", Policy(), "applied", seconds=600)

    def assign(self, request):
        return Assignment(request, None, 0.0, math.inf)

    def record(self, trial, artifact):
        self.wanted_at_first = self.wanted_at_first or len(ray.util.placement_group_table())
        return trial

    def tell(self, trial):
        self.told.append((trial.number, trial.status))
        self.blas_threads = {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_all_workers_are_asked_for_at_once_and_no_trial_waits_for_one_that_cannot_start(workload, scratch):
    script, only_one_fits = Script(6), Placement(parallel=4, threads=1, memory=live_nodes()[0].memory)
    shared = SharedWorkload(workload, LatencyTimer(workload.config.target), None)
    assert run_phase(Dispatcher(script, script, lambda: 600), shared, only_one_fits, 600, scratch, False)
    assert script.told == [(number, "completed") for number in range(6)]
    assert script.wanted_at_first == 4
    assert script.blas_threads == {1}


class Rounds(Script):
    """Rounds of two trials, each after the last has ended. The second is a rival, with so many seconds to start."""

    def __init__(self, count, seconds):
        super().__init__(count)
        self._seconds = seconds

    def ask(self):
        if self.numbers[0] % 2 == 0 and len(self.told) < self.numbers[0]:
            return None
        return replace(super().ask(), rival=len(self.numbers) % 2 == 0)

    def assign(self, request):
        return Assignment(request, None, 0.0, time.time() + self._seconds)

    def record(self, trial, artifact):
        return trial


def finish(dispatcher, worker, assignment):
    dispatcher.goes_on(worker, TrialReport(replace(assignment.request.unfinished(0), status="completed"), final=True))


def test_a_worker_waits_for_the_next_round_and_goes_after_the_last():
    rounds = Rounds(4, seconds=600)
    dispatcher = Dispatcher(rounds, rounds, lambda: 600)
    assert dispatcher.add_worker("a") and dispatcher.add_worker("b")
    for expected in ({"a", "b"}, {"a"}):
        own, rival = dispatcher.start("a"), dispatcher.start("b")
        finish(dispatcher, "b", rival)
        assert dispatcher.start("b") is None and dispatcher.workers == expected
        finish(dispatcher, "a", own)
    assert dispatcher.finished and len(rounds.told) == 4


def test_a_rival_that_finds_no_worker_in_time_does_not_hold_up_the_next_round():
    rounds = Rounds(4, seconds=-1)
    dispatcher = Dispatcher(rounds, rounds, lambda: 600)
    assert dispatcher.add_worker("a") and dispatcher.add_worker("never starts")
    finish(dispatcher, "a", dispatcher.start("a"))
    assert dispatcher.start("a").request.number == 2 and rounds.told == [(0, "completed"), (1, "stopped")]
