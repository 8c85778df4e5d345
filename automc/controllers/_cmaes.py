import math

import numpy as np
from cmaes import CMA

from automc.controllers._builtin import BuiltIn
from automc.controllers._coordinates import Coordinates
from automc.core import Space

_POPULATION = 6
_CHANGES = 3
_CANDIDATES = 16


class CmaEs(BuiltIn):
    """The covariance matrix adaptation evolution strategy (Hansen 2016), centred on `space.start`.

    It drives the library behind Optuna's `CmaEsSampler` directly, as that sampler learns only from its own
    proposals: not from a clipped point, a solver's or a replayed one.
    """

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._unit = self.spread(_CHANGES)
        self._strategy: CMA | None = None

    def propose(self, rng: np.random.Generator) -> Coordinates:
        if self._strategy is None:
            self._strategy = CMA(self.positions(self.start) / self._unit, 1.0, population_size=_POPULATION)
        strategy, fitness = self._strategy, self.fitness()
        while (first := strategy.generation * _POPULATION) + _POPULATION <= len(self.history):
            rows = range(first, first + _POPULATION)
            strategy.tell([(self._clipped_step(self.history[row][0], strategy.mean), -fitness[row]) for row in rows])
        strategy.reseed_rng(int(rng.integers(2**32)))
        return self.pick([self.mutate(self.at(strategy.ask() * self._unit), rng) for _ in range(_CANDIDATES)])

    def _clipped_step(self, coordinates: Coordinates, mean: np.ndarray) -> np.ndarray:
        """A point from elsewhere is drawn towards the mean, or it would blow up the step size."""
        offset = self.positions(coordinates) / self._unit - mean
        reach = math.sqrt(len(mean)) + 2
        return mean + offset * reach / max(float(np.linalg.norm(offset)), reach)
