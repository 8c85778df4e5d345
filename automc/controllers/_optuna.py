"""Optuna's samplers, behind ask and tell."""

from abc import abstractmethod
from heapq import nlargest

import numpy as np
import optuna
from optuna.samplers import BaseGASampler, BaseSampler, GPSampler, NSGAIISampler, RandomSampler, TPESampler
from optuna.trial import TrialState, create_trial

from automc.controllers._builtin import BuiltIn
from automc.controllers._coordinates import Coordinates
from automc.controllers._study import create_study, distributions
from automc.core import Choice, Space, Verdict

_STARTUP = 4
_LARGEST_STUDY, _BEST, _LATEST = 300, 40, 100
_CANDIDATES = 48
_CHANGES = (1, 2, 2, 2, 3)
# A draw takes a third of the driver's time, and one more trial hardly changes a large study's. So it serves one more
# proposal for every so many trials, up to the second figure.
_TRIALS_FOR_A_REUSE, _MOST_REUSES = 25, 5


class _Sampled(BuiltIn):
    """A controller that asks an Optuna sampler."""

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._distributions = distributions(space.dimensions)
        self._study: optuna.Study | None = None
        self._learnt = 0

    @abstractmethod
    def sampler(self, seed: int) -> BaseSampler: ...

    def propose(self, rng: np.random.Generator) -> Coordinates:
        untold = self.history[self._learnt :]
        if self._study is None or len(self._study.get_trials(deepcopy=False)) > _LARGEST_STUDY:
            self._study, untold = create_study(self.sampler(int(rng.integers(2**32)))), self._best_and_latest()
        for coordinates, verdict in untold:
            self._learn(self._study, coordinates, verdict)
        self._learnt = len(self.history)
        trial = self._study.ask(self._distributions)
        params = trial.params
        # Samplers ignore a failed trial. The point that really runs is added when its result comes.
        self._study.tell(trial, state=TrialState.FAIL)
        return tuple(params[name] for name in self._distributions)

    def _best_and_latest(self) -> list[tuple[Coordinates, Verdict | None]]:
        """The trials that a fresh study starts with, since a sampler's time grows with their number."""
        older = [each for each in self.history[:-_LATEST] if each[1] is not None]
        return nlargest(_BEST, older, key=lambda each: each[1].rank if each[1] else ()) + self.history[-_LATEST:]

    def _learn(self, study: optuna.Study, coordinates: Coordinates, verdict: Verdict | None) -> None:
        if verdict is None:
            # For the same reason, a failure is reported as the worst miss so far.
            done = [each for _, each in self.history if each is not None]
            reward = min((each.reward for each in done), default=0.0)
            excess = 1 + max((each.miss for each in done), default=0.0)
        else:
            reward, excess = verdict.reward, verdict.miss or max(verdict.excess.values(), default=-1.0)
        params = dict(zip(self._distributions, coordinates, strict=True))
        # One constraint stands for all: TPE and NSGA-II sum them anyway, and GP would fit a model to each.
        trial = create_trial(
            state=TrialState.RUNNING, params=params, distributions=self._distributions, constraints={"goal": excess}
        )
        study.add_trial(trial)
        added = study.get_trials(deepcopy=False)[-1]
        if isinstance(study.sampler, BaseGASampler):
            # This enrols the trial in the current generation; otherwise it could never be a parent.
            study.sampler.get_trial_generation(study, added)
        study.tell(added.number, reward)


class _Local(_Sampled):
    """Takes only a few of the sampler's changes to the best point, and those by one option.

    A sampler changes most dimensions at once. Among dozens of layers that are nearly right, that always does harm.
    """

    def __init__(self, space: Space, seed: int) -> None:
        super().__init__(space, seed)
        self._sampled: Coordinates = ()
        self._reuses_left = 0

    def propose(self, rng: np.random.Generator) -> Coordinates:
        ordered = [isinstance(dimension, Choice) and dimension.ordered for dimension in self.space.dimensions]
        if not any(ordered):
            return super().propose(rng)
        if self._reuses_left:
            self._reuses_left -= 1
        else:
            self._sampled = super().propose(rng)
            self._reuses_left = min(len(self.history) // _TRIALS_FOR_A_REUSE, _MOST_REUSES)
        sampled, best = self._sampled, self.best()
        moves = {}
        for index, (old, new) in enumerate(zip(best, sampled, strict=True)):
            if new != old:
                moves[index] = old + int(np.sign(new - old)) if ordered[index] else new
        candidates = []
        for _ in range(_CANDIDATES):
            taken = set(rng.permutation(list(moves))[: rng.choice(_CHANGES)].tolist())
            candidates.append(tuple(moves[index] if index in taken else old for index, old in enumerate(best)))
        return self.pick(candidates)


class Tpe(_Local):
    """The tree-structured Parzen estimator (Bergstra et al. 2011)."""

    def sampler(self, seed: int) -> BaseSampler:
        return TPESampler(seed=seed, n_startup_trials=_STARTUP, constant_liar=False)


class Gp(_Local):
    """Bayesian optimization with a Gaussian process and constrained expected improvement."""

    def sampler(self, seed: int) -> BaseSampler:
        return GPSampler(seed=seed, n_startup_trials=_STARTUP)


class Nsga2(_Local):
    """A genetic algorithm (Deb et al. 2002), with a population small enough for a few dozen trials."""

    def sampler(self, seed: int) -> BaseSampler:
        return NSGAIISampler(seed=seed, population_size=6)


class Random(_Sampled):
    """Uniform over the whole space: the baseline that the others must beat."""

    def sampler(self, seed: int) -> BaseSampler:
        return RandomSampler(seed)
