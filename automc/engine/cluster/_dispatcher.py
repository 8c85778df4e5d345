"""Keeps track of a phase's running trials, between the planner and Tune."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from automc.core import Checkpoint
from automc.engine.planning._requests import Planner, TrialReport, TrialRequest

T = TypeVar("T")


@dataclass(repr=False)
class OneShotRef(Generic[T]):
    """Tune keeps every config and result, and writes them all out at the end. A parcel is emptied on arrival."""

    content: T | None

    def take(self) -> T | None:
        content, self.content = self.content, None
        return content

    def __deepcopy__(self, memo: object) -> Self:
        # Tune copies a config several times, and copies would stay full.
        return self


@dataclass
class _Running:
    order: OneShotRef[TrialRequest]
    outcome: TrialReport
    timeout: float
    heard: float | None = None
    """When it last gave a sign of life. None while it waits for a worker."""


class Dispatcher:
    """An error of the planner's waits until Tune has wound down."""

    def __init__(self, planner: Planner, save: Callable[[Checkpoint], None], timeout: Callable[[], float]) -> None:
        self._planner, self._save, self._timeout = planner, save, timeout
        self.running: dict[str, _Running] = {}
        self.error: Exception | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Tune pickles its arguments for `Tuner.restore`, which is never used: the trial log is the record.
        return tuple, ()

    def finished(self) -> bool:
        with self._keeping_errors():
            return bool(self.error) or self._planner.finished()
        return True

    def start(self, key: str) -> OneShotRef[TrialRequest] | None:
        with self._keeping_errors():
            if order := self._planner.next_order():
                self.running[key] = _Running(OneShotRef(order), TrialReport(order.trial), self._timeout())
                return self.running[key].order
        return None

    def heard(self, key: str) -> None:
        if key in self.running:
            self.running[key].heard = monotonic()

    def hung(self) -> list[str]:
        return [key for key, each in self.running.items() if each.heard and monotonic() > each.heard + each.timeout]

    def goes_on(self, key: str, outcome: TrialReport) -> bool:
        if key not in self.running:
            return False
        self.running[key].outcome = replace(outcome, checkpoint=None)
        with self._keeping_errors():
            if outcome.checkpoint:
                self._save(outcome.checkpoint)
            if not (outcome.final or self.error) and (not outcome.can_stop or self._planner.promising(outcome.trial)):
                self.heard(key)
                return True
        self.end(key)
        return False

    def end(self, key: str, error: str | None = None) -> None:
        if running := self.running.pop(key, None):
            running.order.take()
            outcome = running.outcome
            # After an error, what is not logged is tried again on resume.
            if self.error:
                return
            with self._keeping_errors():
                failed = TrialReport(replace(outcome.trial, status="failed", error=error))
                self._planner.learn(failed if error else outcome)

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
