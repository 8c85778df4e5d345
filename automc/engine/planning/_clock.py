from collections.abc import Callable, Mapping
from time import monotonic


class Clock:
    """The search's time, which adds up over invocations."""

    def __init__(self, budget: float, started: float, now: Callable[[], float] = monotonic) -> None:
        self.budget = budget
        self._origin, self._now = started, now
        self._phases: dict[str, float] = {}
        self._current: tuple[str, float] = "prepare", started

    def resume(self, spent: float, phases: Mapping[str, float]) -> None:
        self._origin -= spent
        self._phases = dict(phases)

    def spent(self) -> float:
        return self._now() - self._origin

    def left(self) -> float:
        return self.budget - self.spent()

    def deadline(self, share: float) -> Callable[[], bool]:
        """A function that tells whether this share of the time that is now left has gone."""
        end = self.spent() + share * self.left()
        return lambda: self.spent() > end

    def enter(self, phase: str) -> None:
        self._phases, self._current = self.phases(), (phase, self._now())

    def phases(self) -> dict[str, float]:
        name, since = self._current
        return self._phases | {name: self._phases.get(name, 0.0) + self._now() - since}
