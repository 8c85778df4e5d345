"""Keeps track of a phase's running trials, between the planner and Tune."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, Generic, Self, TypeVar

from automc.engine.planning import Planner
from automc.engine.results._recorder import RunRecorder
from automc.engine.trial._runner import Assignment, TrialReport

T = TypeVar("T")


@dataclass(repr=False)
class OneShotRef(Generic[T]):
    """A reference that is emptied on arrival. Tune keeps every config and result, and writes them all at the end."""

    content: T | None

    def take(self) -> T | None:
        content, self.content = self.content, None
        return content

    def __deepcopy__(self, memo: object) -> Self:
        # Tune copies a config several times, and copies would stay full.
        return self


@dataclass
class _Running:
    """A trial that has been handed to Tune."""

    assignment: OneShotRef[Assignment]
    report: TrialReport
    """Its latest."""
    timeout: float
    heard: float | None = None
    """When it last gave a sign of life. None while it waits for a worker."""


class Dispatcher:
    """Passes trial requests from a planner to Tune, and the reports back to the recorder and the planner."""

    def __init__(self, planner: Planner, recorder: RunRecorder, timeout: Callable[[], float]) -> None:
        self._planner, self._recorder, self._timeout = planner, recorder, timeout
        self.running: dict[str, _Running] = {}
        self.error: Exception | None = None
        """The driver's own, which waits until Tune has wound down."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Tune pickles its arguments for `Tuner.restore`, which is never used: the trial log is the record.
        return tuple, ()

    def finished(self) -> bool:
        with self._keeping_errors():
            return bool(self.error) or self._planner.finished()
        return True

    def start(self, key: str) -> OneShotRef[Assignment] | None:
        with self._keeping_errors():
            if request := self._planner.ask():
                assignment = self._recorder.assign(request)
                report = TrialReport(request.unfinished(assignment.started))
                self.running[key] = _Running(OneShotRef(assignment), report, self._timeout())
                return self.running[key].assignment
        return None

    def heard(self, key: str) -> None:
        if key in self.running:
            self.running[key].heard = monotonic()

    def hung(self) -> list[str]:
        return [key for key, each in self.running.items() if each.heard and monotonic() > each.heard + each.timeout]

    def goes_on(self, key: str, report: TrialReport) -> bool:
        """Takes a trial's report, and says whether the trial should continue."""
        if key not in self.running:
            return False
        self.running[key].report = replace(report, checkpoint=None)
        with self._keeping_errors():
            if report.checkpoint:
                self._recorder.save_checkpoint(report.checkpoint)
            is_over = report.final or self.error is not None
            if not is_over and (not report.can_stop or self._planner.should_continue(report.trial)):
                self.heard(key)
                return True
        self.end(key)
        return False

    def end(self, key: str, error: str | None = None) -> None:
        running = self.running.pop(key, None)
        if running is None:
            return
        running.assignment.take()
        # After an error, what is not logged is tried again on resume.
        if self.error:
            return
        report = running.report
        if error:
            report = TrialReport(replace(report.trial, status="failed", error=error))
        with self._keeping_errors():
            self._planner.tell(self._recorder.record(report.trial, report.artifact))

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error
