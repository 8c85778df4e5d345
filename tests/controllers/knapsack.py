"""A synthetic compression problem: additive gains and costs, a known optimum, and a solver with noisy estimates."""

import json

import numpy as np

from automc.core import Choice, Space, Verdict


class Knapsack:
    def __init__(self, seed, layers=15, error=0.8):
        self._rng = rng = np.random.default_rng(seed)
        self.dimensions, self._costs, self._losses, self._estimates = [], [], [], []
        for layer in range(layers):
            for name, options in (("width", (0, 16, 32, 48, 64)[: rng.integers(3, 6)]), ("bits", (8, 32))):
                features = (layer / layers, float(name == "bits"))
                self.dimensions.append(Choice(f"{layer}.{name}", options, ordered=True, features=features))
                costs = np.arange(len(options)) * rng.integers(3, 9)
                # Each further option wins back less than the one before.
                gains = rng.lognormal(0, 0.6) * 0.6 ** np.arange(len(options) - 1)
                estimates = gains * rng.lognormal(0, error, len(gains))
                self._costs.append(costs.tolist())
                self._losses.append(gains.sum() - np.r_[0, gains.cumsum()])
                self._estimates.append(estimates.sum() - np.r_[0, estimates.cumsum()])
        self._budget = sum(costs[-1] for costs in self._costs) // 2
        self.first = [self._solve(self._estimates, int(self._budget * share)) for share in np.linspace(1, 0.85, 6)]
        self.space = Space(tuple(self.dimensions), self.first[0], self.load)
        self.optimum = self._solve(self._losses, self._budget)

    def _total(self, tables, point):
        return sum(t[d.options.index(point[d.name])] for t, d in zip(tables, self.dimensions, strict=True))

    def load(self, point):
        return self._total(self._costs, point) / self._budget

    def loss(self, point):
        return float(self._total(self._losses, point))

    def verdict(self, point):
        return Verdict(-self.loss(point) + self._rng.normal(0, 0.02), {"cost": self.load(point) - 1})

    def _solve(self, losses, budget):
        best = {0: (0.0, ())}
        for costs, table in zip(self._costs, losses, strict=True):
            reached = {}
            for spent, (loss, path) in best.items():
                for index, cost in enumerate(costs):
                    if spent + cost <= budget:
                        entry = (loss + table[index], (*path, index))
                        reached[spent + cost] = min(reached.get(spent + cost, entry), entry)
            best = reached
        return {d.name: d.options[index] for d, index in zip(self.dimensions, min(best.values())[1], strict=True)}

    def gap_closed(self, controller, trials=60):
        """How much of the way from the solver's best point to the optimum a search gets, two trials at a time."""
        told, running = [], []
        for number in range(trials):
            running.append(self.first[number] if number < len(self.first) else controller.ask())
            while len(running) > (len(self.first) <= number < trials - 1):
                point = json.loads(json.dumps(running.pop(0)))
                told.append((self.verdict(point), point))
                controller.tell(point, told[-1][0])
        chosen = max(told, key=lambda each: each[0].rank)[1]
        start = min(map(self.loss, self.first))
        return (start - self.loss(chosen)) / (start - self.loss(self.optimum))
