import random

from automc.controllers import Controller
from automc.core import Choice


class Climber(Controller):
    """A user's own controller: changes one dimension of the best point so far."""

    told = ()

    def __init__(self, space, seed):
        super().__init__(space, seed)
        self.rng = random.Random(seed)

    def ask(self):
        best = max(self.told, key=lambda each: each[1].rank)[0] if self.told else self.space.start
        each = self.rng.choice(self.space.dimensions)
        point = best | {each.name: self.rng.choice(each.options if isinstance(each, Choice) else (each.low, each.high))}
        return point if self.space.load(point) <= 1 else best

    def tell(self, point, verdict):
        self.rng.seed(f"{self.seed} {len(self.told)} {point}")
        self.told += ((point, verdict),) if verdict else ()
