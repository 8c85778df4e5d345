"""Keeps track of a phase's workers and their trials, between the planner and Tune."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import monotonic, time
from typing import Any

from automc.engine.planning import Planner
from automc.engine.results._recorder import RunRecorder
from automc.engine.trial._runner import Assignment, TrialReport


@dataclass
class _Running:
    """A trial that a worker has taken."""

    report: TrialReport
    """Its latest."""
    timeout: float
    last_heartbeat: float = field(default_factory=monotonic)


class Dispatcher:
    """Passes trial requests from a planner to the workers, and the reports back to the recorder and the planner.

    A worker is known by its Tune trial's ID. A request belongs to no worker until one is ready for it, so none is
    held up by a worker that is slow to start, or whose node has gone.
    """

    def __init__(self, planner: Planner, recorder: RunRecorder, timeout: Callable[[], float]) -> None:
        self._planner, self._recorder, self._timeout = planner, recorder, timeout
        self._waiting: deque[Assignment] = deque()
        self._asks_no_more = False
        self.workers: set[str] = set()
        """Those that are starting too."""
        self.running: dict[str, _Running] = {}
        self.error: Exception | None = None
        """The driver's own, which waits until Tune has wound down."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Tune pickles its arguments for `Tuner.restore`, which is never used: the trial log is the record.
        return tuple, ()

    @property
    def finished(self) -> bool:
        """Whether the planner has no more requests, and all of its trials have ended."""
        return self._asks_no_more and not self._waiting and not self.running

    def add_worker(self, worker: str) -> bool:
        """False if the planner has no request for one more."""
        if not self._ask():
            return False
        self.workers.add(worker)
        return True

    def start(self, worker: str) -> Assignment | None:
        """The next trial for a worker that is free. If there is none, and none can follow, the worker is let go."""
        # A rival that found no worker in time would only hold up the next round.
        while self._waiting and self._waiting[0].request.rival and self._waiting[0].cutoff < time():
            self._end(_unfinished(self._waiting.popleft()))
        if worker not in self.workers or self.error or not (self._waiting or self._ask()):
            # A running trial's result may bring more requests, and a new worker would take seconds to start.
            if self._asks_no_more or self.error or not self.running:
                self.workers.discard(worker)
            return None
        assignment = self._waiting.popleft()
        self.running[worker] = _Running(_unfinished(assignment), self._timeout())
        return assignment

    def hung(self) -> list[str]:
        now = monotonic()
        return [worker for worker, each in self.running.items() if now > each.last_heartbeat + each.timeout]

    def goes_on(self, worker: str, report: TrialReport | None) -> bool:
        """Takes a worker's report, and says whether its trial should continue."""
        if report is None or worker not in self.running:
            return False
        running = self.running[worker]
        running.report = replace(report, checkpoint=None)
        with self._keeping_errors():
            if report.checkpoint:
                self._recorder.save_checkpoint(report.checkpoint)
            is_over = report.final or self.error is not None
            if not is_over and (not report.can_stop or self._planner.should_continue(report.trial)):
                running.last_heartbeat = monotonic()
                return True
        self._end(self.running.pop(worker).report)
        return False

    def lose_worker(self, worker: str, cause: str) -> None:
        """Fails its trial. One that could not start fails a waiting trial, so that the planner can give up."""
        if worker in self.running:
            self._end(self.running.pop(worker).report, cause)
        elif worker in self.workers and self._waiting:
            self._end(_unfinished(self._waiting.popleft()), cause)
        self.workers.discard(worker)

    def stop(self) -> None:
        """Ends every trial with what it has reported so far."""
        self._asks_no_more = True
        self.workers.clear()
        for worker in list(self.running):
            self._end(self.running.pop(worker).report)
        while self._waiting:
            self._end(_unfinished(self._waiting.popleft()))

    def _ask(self) -> bool:
        """Queues the planner's next request, if it has one now."""
        if self._asks_no_more or self.error:
            return False
        with self._keeping_errors():
            if not self._planner.finished() and (request := self._planner.ask()):
                self._waiting.append(self._recorder.assign(request))
                return True
            self._asks_no_more = self._planner.finished()
        return False

    def _end(self, report: TrialReport, error: str | None = None) -> None:
        # After an error, what is not logged is tried again on resume.
        if self.error:
            return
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


def _unfinished(assignment: Assignment) -> TrialReport:
    return TrialReport(assignment.request.unfinished(assignment.started))
