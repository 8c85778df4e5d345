import json
from collections.abc import Callable, Iterable

from automc.controllers import make_controller
from automc.core import Point, Space, Trial, Verdict


class Study:
    """A controller, and the rule by which trials are told to it. It is built by replaying the log."""

    def __init__(
        self, controller: str, space: Space, seed: int, judge: Callable[[Trial], Verdict], history: Iterable[Trial]
    ) -> None:
        self._names = [dimension.name for dimension in space.dimensions]
        self._controller = make_controller(controller, space, seed)
        self._judge = judge
        self.verdicts: dict[int, Verdict] = {}
        for trial in history:
            self.tell(trial)

    def ask(self) -> Point:
        # As it will be when it is read back from the log.
        return json.loads(json.dumps(self._controller.ask()))

    def tell(self, trial: Trial, point: Point | None = None) -> None:
        """`point` is a proposal that turned out to be the same as this trial's."""
        if trial.metrics:
            self.verdicts[trial.number] = self._judge(trial)
        asked = point or trial.point
        self._controller.tell({name: asked[name] for name in self._names}, self.verdicts.get(trial.number))
