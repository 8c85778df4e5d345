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
    return np.quantile(_rounds(files, seconds, _RUNS_IN_A_TURN), _QUIET_QUANTILE, axis=0).tolist()


def time_beside(reference: tuple[Session, Any], file: tuple[Session, Any], seconds: float) -> tuple[float, float]:
    """The same for a window too short to hold a quiet moment: typical times, from runs that closely follow each other.

    Their ratio is steady, but it is the quiet one only between files of the same kind, int8 or float.
    """
    reference_ms, own_ms = _rounds([reference, file], seconds, 1).T
    return float(np.median(reference_ms)), float(np.median(own_ms / reference_ms) * np.median(reference_ms))


def _rounds(files: Sequence[tuple[Session, Any]], seconds: float, runs: int) -> NDArray[np.float64]:
    fed = [(session, session.feed(inputs)) for session, inputs in files]
    rounds: list[list[float]] = []
    end = perf_counter() + seconds
    while perf_counter() < end or len(rounds) < _FEWEST_ROUNDS:
        rounds.append([_turn(session, feed, runs) for session, feed in fed])
    return 1000 * np.array(rounds)


def _turn(session: Session, feed: Feed, most: int) -> float:
    session.run(feed)  # The file before has just evicted this one from the caches.
    runs: list[float] = []
    while len(runs) < most and sum(runs) < _LONGEST_TURN:
        start = perf_counter()
        session.run(feed)
        runs.append(perf_counter() - start)
    return float(np.median(runs))
