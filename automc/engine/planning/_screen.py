"""Revises a controller's proposal before a trial is spent on it, by Thompson sampling of the sensitivities."""

from collections.abc import Callable, Mapping, Sequence
from math import log

import numpy as np

from automc.core import LEAST_DIVERGENCE, Point, Trial
from automc.surrogates import DivergenceModel, priors

_MOST_SWAPS, _MOST_MOVES, _SWAPS_TO_CHECK, _MOST_TRIALS = 3, 150, 6, 200
_GROWTH_TO_REFIT = 1.5
# The deviation of the logarithm of the factor by which one option's sensitivity is wrong, beyond its layer's.
_OPTION_DEVIATION = 0.2
# A full draw changes so many of the options that few trials would land near the best.
_SHARE_OF_A_DRAW = 0.6


class Screen:
    """A Bayesian linear regression of what the divergence model gets wrong, and the swaps that it favours."""

    def __init__(
        self,
        model: DivergenceModel,
        options: Mapping[str, Sequence[int]],
        start: Point,
        load: Callable[[Point], float],
        elasticity: float,
        least_load: float,
    ) -> None:
        """`options` are those that a swap may take. Down to `least_load`, load is worth `elasticity` in divergence."""
        self._load, self._elasticity, self._least_load = load, elasticity, least_load
        cells = [(name, option) for name, each in model.sensitivities.items() for option in each]
        self._cells, self._places = cells, {cell: at for at, cell in enumerate(cells)}
        self._choices = np.repeat(np.arange(len(model.sensitivities)), [*map(len, model.sensitivities.values())])
        self._open = np.array([option in options.get(name, ()) for name, option in cells])
        self._prices = np.zeros(len(cells))
        self._prices[self._open] = [load(start | dict([cells[at]])) for at in np.flatnonzero(self._open)]
        self._start, self._prior = start, model
        self._deviations = np.array(
            [priors.DIVERGENCE_SCALE_DEVIATION, priors.DIVERGENCE_POWER_DEVIATION]
            + [priors.LAYER_WEIGHT_DEVIATION] * len(model.sensitivities)
            + [_OPTION_DEVIATION] * len(cells)
        )
        self._linearise([])

    def revisions(self, proposal: Point, untrained: Sequence[Trial], rng: np.random.Generator) -> list[Point]:
        """The proposal, and then what each of a few swaps makes of it. A swap changes one or two options."""
        # Plain int8 may be from before a resume, when the space had other choices.
        choices = self._prior.sensitivities.keys()
        scored = [trial for trial in untrained if trial.divergence is not None and choices <= trial.point.keys()]
        if len(scored) > _GROWTH_TO_REFIT * self._fitted_to:
            self._linearise(scored)
        sensitivities = self._draw(scored[-_MOST_TRIALS:], rng)
        points = [proposal]
        while len(points) <= _MOST_SWAPS and (better := self._swap(points[-1], sensitivities, rng)):
            points.append(better)
        return points

    def _linearise(self, trials: Sequence[Trial]) -> None:
        """The regression is linear about a fitted model, and is only right where that is nearly right."""
        self._model = self._prior.fitted([(trial.point, trial.divergence or 0.0) for trial in trials])
        self._sensitivities = np.array([self._model.sensitivities[name][option] for name, option in self._cells])
        self._fitted_to = len(trials)
        self._observed: dict[int, tuple[np.ndarray, float, float]] = {}

    def _taken(self, point: Point) -> np.ndarray:
        return np.array([self._places[name, point[name]] for name in self._model.sensitivities])

    def _observe(self, trial: Trial) -> tuple[np.ndarray, float, float]:
        """The slopes of the logarithm of its predicted divergence, that prediction's error, and its noise."""
        if trial.number not in self._observed:
            taken, predicted = self._taken(trial.point), log(self._model(trial.point))
            shares = self._model.power * self._sensitivities[taken]
            shares /= self._sensitivities[taken].sum() + LEAST_DIVERGENCE
            by_option = np.zeros(len(self._cells))
            by_option[taken] = shares
            measured = max(trial.divergence or 0.0, LEAST_DIVERGENCE)
            noise = priors.DIVERGENCE_NOISE + priors.DIVERGENCE_NOISE_FLOOR / measured
            slopes = np.concatenate([[1.0, predicted - log(self._model(self._start))], shares, by_option])
            self._observed[trial.number] = slopes, log(measured) - predicted, noise
        return self._observed[trial.number]

    def _draw(self, trials: Sequence[Trial], rng: np.random.Generator) -> np.ndarray:
        """Sensitivities from the posterior: a draw from the prior, corrected by the trials (Matheron's rule)."""
        logs = _SHARE_OF_A_DRAW * rng.normal(0, self._deviations)
        if trials:
            slopes, errors, noise = map(np.array, zip(*map(self._observe, trials), strict=True))
            unexplained = errors - slopes @ logs - _SHARE_OF_A_DRAW * rng.normal(0, noise)
            weighted = slopes * self._deviations**2
            logs += weighted.T @ np.linalg.solve(weighted @ slopes.T + np.diag(noise**2), unexplained)
        return self._sensitivities * np.exp(logs[2 + self._choices] + logs[-len(self._cells) :])

    def _swap(self, point: Point, sensitivities: np.ndarray, rng: np.random.Generator) -> Point | None:
        taken, load = self._taken(point), self._load(point)
        moves = rng.permutation(np.setdiff1d(np.flatnonzero(self._open), taken))[:_MOST_MOVES]
        choices, total = self._choices[moves], sensitivities[taken].sum()
        harms = sensitivities[moves] - sensitivities[taken[choices]]
        prices = self._prices[moves] - self._prices[taken[choices]]
        # Each pair of moves, with the single ones on the diagonal.
        second = 1 - np.eye(len(moves))
        totals, loads = total + harms[:, None] + second * harms, load + prices[:, None] + second * prices
        possible = np.triu((choices[:, None] != choices) | (second == 0)) & (loads <= max(load, 1))
        present = self._loss(total, load)
        losses = np.where(possible, self._loss(totals, loads), np.inf)
        for at in np.argsort(losses, axis=None)[:_SWAPS_TO_CHECK]:
            if losses.flat[at] >= present:
                break
            swapped = point | dict(self._cells[moves[each]] for each in divmod(at, len(moves)))
            # Prices do not add up exactly: a layer's cost depends on two widths.
            exact = self._load(swapped)
            if exact <= max(load, 1) and self._loss(totals.flat[at], exact) < present:
                return swapped
        return None

    def _loss(self, total: np.ndarray | float, load: np.ndarray | float) -> np.ndarray:
        divergence = self._model.power * np.log(np.maximum(total, LEAST_DIVERGENCE))
        return divergence + self._elasticity * np.log(np.maximum(load, self._least_load))
