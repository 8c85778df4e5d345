"""Times files in turn, so that whatever else the machine is doing touches them all alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from time import perf_counter, thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray

Clock = Callable[[], float]
Rounds = list[list[list[float]]]
"""For each round and each file, the milliseconds of the runs in its turn."""

# A busy neighbour slows int8 and float code unequally, so even a ratio of medians drifts by a tenth.
_QUIET_QUANTILE = 0.02
_RUNS_IN_A_TURN = 5
_LONGEST_TURN_MS = 50
_FEWEST_ROUNDS = 3
_BOOTSTRAP_BLOCKS = 20
_RESAMPLES = 200


@dataclass(frozen=True)
class Call:
    """One run of a file on each of its batches."""

    run: Callable[[Any], object]
    feeds: Sequence[Any]

    def __call__(self) -> None:
        for feed in self.feeds:
            self.run(feed)


@dataclass(frozen=True)
class Timing:
    """A file's latency, in milliseconds."""

    ms: float
    """At the machine's quietest moments."""
    speedup_range: tuple[float, float] | None
    """The 95% interval of the first file's `ms` over this one's. None if a command had time for too few rounds."""
    median_ms: float
    p95_ms: float


def time_copies(copies: Sequence[Sequence[Call]], seconds: float) -> list[Timing]:
    """Times files in interleaved runs. Each of `copies` has a session of every file."""
    return summarise(_rounds(copies, seconds, _RUNS_IN_A_TURN), len(copies))


def time_pair(reference: Call, file: Call, seconds: float, on_this_thread: bool = False) -> tuple[float, float]:
    """The typical times of a reference and a file, from runs that closely follow each other.

    It is for a window too short to hold a quiet moment.
    Their ratio is steady, but it is the quiet one only between files of the same kind, int8 or float.
    Other processes interrupt most long runs and few short ones, so runs `on_this_thread` are timed by its CPU time.
    """
    clock = thread_time if on_this_thread and _is_fine(thread_time) else perf_counter
    reference_ms, own_ms = np.array(_rounds([[reference, file]], seconds, 1, clock))[..., 0].T
    return float(np.median(reference_ms)), float(np.median(own_ms / reference_ms) * np.median(reference_ms))


def summarise(rounds: Rounds, copies: int = 1) -> list[Timing]:
    turns = np.array([[np.median(runs) for runs in each] for each in rounds])
    ranges = _speedup_ranges(turns, copies) if len(turns) >= _FEWEST_ROUNDS else [None] * turns.shape[1]
    return [
        Timing(float(quiet), interval, *np.quantile(list(chain(*runs)), [0.5, 0.95]).tolist())
        for quiet, interval, runs in zip(_quiet(turns), ranges, zip(*rounds, strict=True), strict=True)
    ]


def _quiet(turns: NDArray[Any]) -> NDArray[Any]:
    return np.quantile(turns, _QUIET_QUANTILE, axis=0)


def _speedup_ranges(turns: NDArray[Any], copies: int) -> list[tuple[float, float]]:
    """A bootstrap over sessions and over blocks of rounds, since neighbouring rounds are not independent."""
    random, by_copy = np.random.default_rng(0), turns.reshape(-1, copies, turns.shape[1])
    blocks = np.array_split(by_copy, min(_BOOTSTRAP_BLOCKS, len(by_copy)))
    ratios = []
    for _ in range(_RESAMPLES):
        drawn = np.concatenate([blocks[at] for at in random.integers(len(blocks), size=len(blocks))])
        sessions = random.integers(copies, size=(1, *by_copy.shape[1:]))
        quiet = _quiet(np.take_along_axis(drawn, sessions, 1).reshape(-1, turns.shape[1]))
        ratios.append(quiet[0] / quiet)
    measured = _quiet(turns)[0] / _quiet(turns)
    lows, highs = np.quantile(ratios, [0.025, 0.975], axis=0)
    return list(zip(np.minimum(lows, measured).tolist(), np.maximum(highs, measured).tolist(), strict=True))


def _is_fine(clock: Clock) -> bool:
    """Some systems count a thread's time only at each tick of the scheduler."""
    return len({clock() for _ in range(3)}) == 3


def _rounds(copies: Sequence[Sequence[Call]], seconds: float, runs: int, clock: Clock = perf_counter) -> Rounds:
    rounds: Rounds = []
    end = perf_counter() + seconds
    while perf_counter() < end or len(rounds) < _FEWEST_ROUNDS:
        rounds += [[_turn(call, runs, clock) for call in calls] for calls in copies]
    return rounds


def _turn(call: Call, most: int, clock: Clock) -> list[float]:
    call.run(call.feeds[0])  # The file before has just evicted this one from the caches.
    runs: list[float] = []
    while len(runs) < most and sum(runs) * len(call.feeds) < _LONGEST_TURN_MS:
        start = clock()
        call()
        runs.append(1000 * (clock() - start) / len(call.feeds))
    return runs
