"""The closing measurements, once Ray is gone: the front is timed again, alone, and then scored on the test set."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from automc.core import Trial, to_json
from automc.data import Split, take
from automc.engine.planning._history import BASELINE
from automc.engine.results._recorder import RunRecorder
from automc.engine.trial._workload import Workload, shaping, sized
from automc.runtimes import LatencyTimer, Runner, open_file

_REPORTING_SECONDS = 3.0
_MOST_RUNNERS = 8


def time_again(workload: Workload, ledger: RunRecorder, timer: LatencyTimer, seconds: float) -> None:
    trials, batch_size = _with_the_baseline(ledger, ledger.front), workload.config.target.batch_size
    files = [
        (ledger.file(trial), workload.subject.resized(trial.policy.overrides).timed(batch_size)) for trial in trials
    ]
    timings = timer.in_turn(files, seconds)
    # Files that differ only in their weights take the same time, and noise must not choose between them.
    shapes = [
        (to_json(replace(trial.policy, overrides={})), json.dumps(shaping(trial.policy.overrides))) for trial in trials
    ]
    alike = [
        min((timing for timing, other in zip(timings, shapes, strict=True) if other == shape), key=lambda each: each.ms)
        for shape in shapes
    ]
    ledger.amend(
        *(
            replace(
                trial,
                metrics=replace(trial.metrics, latency_ms=timing.ms),
                baseline_latency_ms=alike[0].ms,
                speedup_range=None if timing is alike[0] else timing.speedup_range,
                hardware=workload.hardware,
            )
            for trial, timing in zip(trials, alike, strict=True)
            if trial.metrics
        )
    )


def score_on_test(workload: Workload, ledger: RunRecorder, test: Split, cores: int) -> None:
    """The baseline and the best always; the rest of the front while there is time."""
    assert ledger.best
    needed = {BASELINE, ledger.best.number}
    with ThreadPoolExecutor(cores) as pool:
        for trial in _with_the_baseline(ledger, [ledger.best, *ledger.front]):
            seconds = len(test) * workload.baseline.seconds_per_example / (trial.speedup or 1.0) / cores
            if (
                trial.number in needed
                or seconds < ledger.clock.left() + 0.05 * ledger.clock.budget - _REPORTING_SECONDS
            ):
                # A runner for each share of the rows scales better than several threads for each small batch.
                file, count = ledger.file(trial), min(cores, _MOST_RUNNERS)
                runners = [open_file(file, workload.config.target, cores // count) for _ in range(count)]
                split = sized(test, trial.policy.overrides)
                ledger.test_scores[trial.number] = workload.task.evaluate(partial(_shared_out, pool, runners), split)[0]


def _shared_out(pool: ThreadPoolExecutor, runners: list[Runner], inputs: Any) -> list[Tensor]:
    shares = torch.arange(len(tree_leaves(inputs)[0])).chunk(len(runners))
    parts = pool.map(lambda runner, rows: runner.predict(take(inputs, rows)), runners, shares)
    return [torch.cat(output) for output in zip(*parts, strict=True)]


def _with_the_baseline(ledger: RunRecorder, trials: list[Trial]) -> list[Trial]:
    numbers = dict.fromkeys([BASELINE, *(trial.number for trial in trials)])
    return [ledger.standings.trials[number] for number in numbers]
