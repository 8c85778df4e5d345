"""Times files in turn, so that whatever else the machine is doing touches them all alike."""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from automc.runtimes._session import Feed, Session

# A busy neighbour slows int8 and float code unequally, so even a ratio of medians drifts by a tenth.
_QUIET_QUANTILE = 0.02
_RUNS_IN_A_TURN = 5
_LONGEST_TURN = 0.05
_FEWEST_ROUNDS = 3


def time_in_turn(files: Sequence[tuple[Session, Any]], seconds: float) -> list[float]:
    """Each file's latency on its batch, in milliseconds, at its quietest moments within about `seconds`."""
    return np.quantile(_rounds(files, seconds), _QUIET_QUANTILE, axis=0).tolist()


def time_beside(files: Sequence[tuple[Session, Any]], seconds: float) -> list[float]:
    """The same for a window that is too short to hold a quiet moment: typical times, whose ratios are steady.

    Such a ratio is true only between files of the same kind, int8 or float.
    """
    rounds = _rounds(files, seconds)
    return (np.median(rounds / rounds[:, -1:], axis=0) * np.median(rounds[:, -1])).tolist()


def _rounds(files: Sequence[tuple[Session, Any]], seconds: float) -> NDArray[np.float64]:
    fed = [(session, session.feed(inputs)) for session, inputs in files]
    rounds: list[list[float]] = []
    end = perf_counter() + seconds
    while perf_counter() < end or len(rounds) < _FEWEST_ROUNDS:
        rounds.append([_turn(session, feed) for session, feed in fed])
    return 1000 * np.array(rounds)


def _turn(session: Session, feed: Feed) -> float:
    session.run(feed)  # The file before has just evicted this one from the caches.
    runs: list[float] = []
    while len(runs) < _RUNS_IN_A_TURN and sum(runs) < _LONGEST_TURN:
        start = perf_counter()
        session.run(feed)
        runs.append(perf_counter() - start)
    return float(np.median(runs))
