"""The closing measurements, once Ray is gone: the front is timed again, alone, and then scored on the test set."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from automc.core import Trial, to_json
from automc.data import Split
from automc.engine._ledger import Ledger
from automc.engine._standings import BASELINE
from automc.engine._workload import Workload, shaping, sized
from automc.runtimes import Session, hardware, time_in_turn

_REPORTING_SECONDS = 3.0


def time_again(workload: Workload, ledger: Ledger, seconds: float) -> None:
    trials, target = _with_the_baseline(ledger, ledger.front), workload.config.target
    files = [
        (
            Session(ledger.file(trial), target.threads),
            sized(workload.subject.train, trial.policy.overrides).sample(target.batch_size)[0],
        )
        for trial in trials
    ]
    times = time_in_turn(files, seconds)
    # Files that differ only in their weights take the same time, and noise must not choose between them.
    shapes = [
        (to_json(replace(trial.policy, overrides={})), json.dumps(shaping(trial.policy.overrides))) for trial in trials
    ]
    alike = [min(time for time, other in zip(times, shapes, strict=True) if other == shape) for shape in shapes]
    ledger.amend(
        *(
            replace(
                trial,
                metrics=replace(trial.metrics, latency_ms=time),
                baseline_latency_ms=alike[0],
                hardware=hardware(),
            )
            for trial, time in zip(trials, alike, strict=True)
            if trial.metrics
        )
    )


def score_on_test(workload: Workload, ledger: Ledger, test: Split, cores: int) -> None:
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
                # One thread for each share of the rows scales better than several for each small batch.
                answer = partial(sized(test, trial.policy.overrides).answered_by, Session(ledger.file(trial)).predict)
                parts = pool.map(answer, torch.arange(len(test)).chunk(cores))
                outputs = [torch.cat(output) for output in zip(*parts, strict=True)]
                ledger.test_scores[trial.number] = workload.task.score(outputs, test.targets)


def _with_the_baseline(ledger: Ledger, trials: list[Trial]) -> list[Trial]:
    numbers = dict.fromkeys([BASELINE, *(trial.number for trial in trials)])
    return [ledger.standings.trials[number] for number in numbers]
