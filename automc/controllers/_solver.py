from automc.controllers._controller import Controller
from automc.core import Point, Verdict

SOLVER = "solver"


class SolverAlone(Controller):
    """Proposes nothing but the solver's point, which shows what the other controllers add."""

    def ask(self) -> Point:
        return dict(self.space.start)

    def tell(self, point: Point, verdict: Verdict | None) -> None:
        pass
