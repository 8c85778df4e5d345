from abc import ABC, abstractmethod

from automc.core import Point, Space, Verdict


class Controller(ABC):
    """Proposes points of a space, and learns from how they did.

    A controller stores nothing: a search that resumes builds a new one, and tells it every finished trial.
    """

    def __init__(self, space: Space, seed: int) -> None:
        self.space = space
        self.seed = seed

    @abstractmethod
    def ask(self) -> Point:
        """A value for each dimension, by its name. Earlier proposals may still be running."""

    @abstractmethod
    def tell(self, point: Point, verdict: Verdict | None) -> None:
        """Learn a point's result; None if its trial failed. Results come in any order, and from other proposers too."""
