from collections.abc import Mapping

from automc.controllers._controller import Controller
from automc.controllers._coordinates import decode, encode
from automc.core import InputError, Point, Space, Verdict


def load_controller(reference: str) -> type[Controller]:
    # The config package is slow to import, and `import automc` should not wait for it.
    from automc.config import load_code

    kind = load_code(reference, "search.controller")
    if not (isinstance(kind, type) and issubclass(kind, Controller)):
        raise InputError(f"search.controller: {reference} must be a subclass of automc.Controller")
    return kind


class Custom(Controller):
    """A user's controller, whose proposals are checked here so that a mistake is not blamed on a trial."""

    def __init__(self, reference: str, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._name = f"search.controller: {reference}"
        kind = load_controller(reference)
        try:
            self._inner = kind(space, seed)
        except TypeError as error:
            raise InputError(f"{self._name} cannot be built from (space, seed): {error}") from error

    def ask(self) -> Point:
        point, dimensions = self._inner.ask(), self.space.dimensions
        if not isinstance(point, Mapping):
            raise InputError(f"{self._name} must propose a dict of values by dimension name, not {point!r:.60}")
        names = {dimension.name for dimension in dimensions}
        try:
            for name in point:
                if name not in names:
                    raise InputError(f"{name!r} is not a dimension")
            return decode(dimensions, encode(dimensions, point))
        except InputError as error:
            raise InputError(f"{self._name} proposed a point outside the space: {error}") from None

    def tell(self, point: Point, verdict: Verdict | None) -> None:
        self._inner.tell(point, verdict)
