"""The final measurements, once Ray is gone: the kept models are timed again, alone, and scored on the test set."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.core import Trial, to_json
from automc.data import Split, take
from automc.engine.planning import BASELINE, TimeBudget, shaping
from automc.engine.results._recorder import RunRecorder
from automc.engine.trial._workload import Workload, sized
from automc.runtimes import PROMPT_TOKENS, LatencyTimer, Runner, Timing, runtime_of, timed_tokens

_REPORTING_SECONDS = 3.0
_TOLERATED_OVERRUN = 0.05
_MOST_RUNNERS = 8
_TIMING_SHARE, _LEAST_TIMING_SECONDS = 0.02, 0.5


def time_again(
    recorder: RunRecorder,
    budget: TimeBudget,
    timer: LatencyTimer,
    batch: Callable[[Trial], Any],
    numbers: Iterable[int],
) -> None:
    """Times these trials' files in turn with the baseline, each on its `batch`."""
    trials = [budget.history.trials[number] for number in sorted({BASELINE, *numbers})]
    files = [(recorder.file(trial.number), batch(trial)) for trial in trials]
    # A run that ended long before its time is not then timed for longer than it took.
    seconds = min(budget.final_timing_seconds, max(_TIMING_SHARE * budget.clock.spent(), _LEAST_TIMING_SECONDS))
    # Files that differ only in their weights take the same time, and noise must not choose between them.
    fastest: dict[object, Timing] = {}
    for trial, timing in zip(trials, timer.in_turn(files, seconds), strict=True):
        key = _architecture(trial)
        fastest[key] = min(fastest.get(key, timing), timing, key=lambda each: each.ms)

    baseline, amended = fastest[_architecture(trials[0])], []
    for trial in trials:
        assert trial.metrics
        timing = fastest[_architecture(trial)]
        amended.append(
            replace(
                trial,
                metrics=replace(trial.metrics, latency_ms=timing.ms),
                baseline_latency_ms=baseline.ms,
                speedup_range=None if timing is baseline else timing.speedup_range,
                hardware=budget.history.hardware,
            )
        )
    recorder.amend(amended)


def time_prompts(recorder: RunRecorder, timer: LatencyTimer, numbers: Iterable[int]) -> dict[int, float]:
    """The tokens a second at which these trials' language models read a prompt."""
    timed = {number: (recorder.file(number), timed_tokens(PROMPT_TOKENS)) for number in numbers}
    return {number: 1000 * PROMPT_TOKENS / timer.in_turn([each], 0.0)[0].ms for number, each in timed.items()}


def scores_on_test(workload: Workload, recorder: RunRecorder, budget: TimeBudget, test: Split) -> dict[int, float]:
    """Test scores of the baseline, the best and plain int8, and of the rest of the front while there is time."""
    history, clock, cores = budget.history, budget.clock, budget.cores_here
    needed = [BASELINE, *(trial.number for trial in (history.best, history.int8) if trial)]
    runtime, count, scores = runtime_of(workload.config.target), min(cores, _MOST_RUNNERS), {}
    with ThreadPoolExecutor(cores) as pool:
        for number in dict.fromkeys([*needed, *(trial.number for trial in history.front)]):
            trial = history.trials[number]
            seconds = len(test) * workload.baseline.seconds_per_example / (trial.speedup or 1.0) / cores
            if number in needed or seconds < clock.left() + _TOLERATED_OVERRUN * clock.budget - _REPORTING_SECONDS:
                # A runner for each share of the rows scales better than several threads for each small batch.
                runners = [runtime.open(recorder.file(number), cores // count) for _ in range(count)]
                predict = partial(_predict_in_shares, pool, runners)
                if number != BASELINE or not workload.config.data.unlabelled:
                    scores[number] = workload.task.evaluate(predict, sized(test, trial.policy.overrides))[0]
                else:
                    # The baseline, which comes first, supplies the labels in the pass that scores it.
                    labels, statistics = workload.task.label(predict, test)
                    scores[number] = workload.task.score(statistics, labels)
                    test = replace(test, labels=tree_map_only(Tensor, Tensor.numpy, labels))
    return scores


def _architecture(trial: Trial) -> object:
    """The file's size is part of it, since an earlier release may have written the same policy as another graph."""
    assert trial.metrics
    policy = trial.policy
    return to_json(replace(policy, overrides={})), json.dumps(shaping(policy.overrides)), trial.metrics.size_bytes


def _predict_in_shares(pool: ThreadPoolExecutor, runners: list[Runner], inputs: Any) -> list[Tensor]:
    shares = torch.arange(len(tree_leaves(inputs)[0])).chunk(len(runners))
    parts = pool.map(lambda runner, rows: runner.predict(take(inputs, rows)), runners, shares)
    return [torch.cat(output) for output in zip(*parts, strict=True)]
