import math
from abc import abstractmethod
from statistics import NormalDist

import numpy as np

from automc.controllers._budget import clip
from automc.controllers._controller import Controller
from automc.controllers._coordinates import Coordinates, decode, encode, from_position, step, to_position
from automc.core import Choice, Point, Space, Verdict

_RETRIES = 8


class BuiltIn(Controller):
    """The base of the built-in controllers, which begin at `space.start`, keep to the budget and avoid repeats.

    They learn from `history` when next asked, so from the points that ran and never from those before clipping.
    """

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self.start = encode(space.dimensions, space.start)
        self.steps = np.array([step(dimension) for dimension in space.dimensions])
        self.history: list[tuple[Coordinates, Verdict | None]] = []
        self._seen: set[Coordinates] = set()
        self._loads: list[float] = []
        self._asked = 0
        self._best: tuple[tuple[float, float], Coordinates] | None = None
        self._load_pays: bool | None = None
        """None until it has been worked out for the history as it stands."""

    @abstractmethod
    def propose(self, rng: np.random.Generator) -> Coordinates:
        """The next point, which may be over the budget."""

    def worth(self, proposal: Coordinates, rng: np.random.Generator) -> np.ndarray:
        """For each dimension, how unwilling clipping should be to lower it."""
        # Taking back what the proposal has just raised would only lead to the best point again.
        raised = np.greater(proposal, self.best())
        return rng.lognormal(0, 1, len(proposal)) * np.where(raised, 100, 1)

    def ask(self) -> Point:
        # The history's length is in the seed, so that a resumed search does not draw its first points again.
        rng = np.random.default_rng([self.seed % 2**32, len(self.history), self._asked])
        self._asked += 1
        proposal = self.propose(rng) if self._seen and self.start else self.start
        for _ in range(_RETRIES):
            clipped = clip(self.space, proposal, self.worth(proposal, rng), rng)
            if clipped not in self._seen:
                break
            proposal = self.at(self.positions(proposal) + rng.normal(0, self.spread(2)))
        self._seen.add(clipped)
        return decode(self.space.dimensions, clipped)

    def tell(self, point: Point, verdict: Verdict | None) -> None:
        coordinates = encode(self.space.dimensions, point)
        if verdict is not None and not all(map(math.isfinite, (verdict.reward, *verdict.excess.values()))):
            verdict = None
        self._seen.add(coordinates)
        self._loads.append(self.space.load(decode(self.space.dimensions, coordinates)))
        self.history.append((coordinates, verdict))
        self._load_pays = None
        if verdict is not None and (self._best is None or (verdict.rank, coordinates) > self._best):
            self._best = verdict.rank, coordinates

    def pick(self, candidates: list[Coordinates]) -> Coordinates:
        """The first new candidate that fits the budget; the one that fills it best, where load has bought reward."""
        new = [each for each in dict.fromkeys(candidates) if each not in self._seen] or candidates
        loads = np.array([self.space.load(decode(self.space.dimensions, each)) for each in new])
        if self._load_pays is None:
            self._load_pays = len(self.history) > 1 and bool(np.cov(self._loads, self.fitness())[0, 1] > 0)
        return new[np.where(loads > 1, -loads, loads if self._load_pays else 0).argmax()]

    def best(self) -> Coordinates:
        return self._best[1] if self._best else self.start

    def fitness(self) -> np.ndarray:
        """One number for each told point, for learners that know no constraints: the reward, less a penalty."""
        done = [verdict for _, verdict in self.history if verdict is not None]
        if not done:
            return np.zeros(len(self.history))
        rewards = np.array([verdict.reward for verdict in done])
        misses = np.array([verdict.miss for verdict in done])
        met = misses == 0
        # Rewards have no fixed unit, so a miss is priced by how the two vary.
        variation = np.std([max(verdict.excess.values(), default=0) for verdict in done])
        price = (rewards.std() or 1) / (variation or 1)
        ceiling = rewards[met].max() if met.any() else rewards.min()
        values = np.minimum(rewards, ceiling) - price * misses
        fitness = np.full(len(self.history), values.min() - values.std())
        fitness[[verdict is not None for _, verdict in self.history]] = values
        return fitness

    def spread(self, changes: float) -> np.ndarray:
        """For each position, the deviation of normal noise that changes about so many options in all."""
        chance = min(changes / max(len(self.steps), 1), 0.5)
        return self.steps / 2 / NormalDist().inv_cdf(1 - chance / 2)

    def mutate(self, coordinates: Coordinates, rng: np.random.Generator) -> Coordinates:
        """Now and then, draw an unordered choice afresh: noise on its position would reach only its neighbours."""
        chance = min(1 / len(coordinates), 0.25)
        return tuple(
            int(rng.integers(len(dimension.options)))
            if isinstance(dimension, Choice) and not dimension.ordered and rng.random() < chance
            else coordinate
            for dimension, coordinate in zip(self.space.dimensions, coordinates, strict=True)
        )

    def positions(self, coordinates: Coordinates) -> np.ndarray:
        return np.array(list(map(to_position, self.space.dimensions, coordinates)))

    def at(self, positions: np.ndarray) -> Coordinates:
        return tuple(map(from_position, self.space.dimensions, positions))
