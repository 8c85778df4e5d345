"""Turns the goal into a problem that cheap trials can answer: the least divergence at the cost that is in reach."""

from dataclasses import replace
from math import inf, log

import numpy as np

from automc.core import FLOAT_BITS, INT8, LEAST_DIVERGENCE, Choice, Point, Range, Space, Trial, Verdict
from automc.engine.planning._history import TrialHistory
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.engine.prepare._profiling import ModelProfile
from automc.search_spaces import LayerChoice

# Where the first proposals lie, as multiples of the aim's damage.
FIRST_PROPOSALS = (1.0, 0.0, 0.5, 0.25, 1.5)
_FEWEST_OPEN_BITS, _OPEN_REGRET = 3, 0.01


def _is_switch(knob: LayerChoice) -> bool:
    return knob.options == (INT8, FLOAT_BITS) and knob.is_bits


class CostTarget:
    def __init__(self, survey: ModelProfile, standings: TrialHistory, core_seconds: float, slack: float) -> None:
        """`core_seconds` is the training that the winner will get. A point may cost `slack` times the aim."""
        self._survey, self._standings, self._goal = survey, standings, standings.goal
        self._core_seconds, self._slack = core_seconds, slack
        self._forecast = Surrogate(survey, standings)
        self._points = self._forecast.points()
        # What needs no training, such as int8 alone, is in hand already, and so is not worth aiming at.
        untrained = [
            trial
            for trial in standings.attempts
            if trial.origin == "solver" and trial.met and not trial.estimate and not standings.is_foreign(trial)
        ]
        in_hand = max((trial for trial in untrained if not trial.examples), key=standings.rank, default=None)
        self.point = self._forecast.choose(map(Candidate, self._points), core_seconds, in_hand).point
        self.cost = self.cost_of(self.point)
        self._exchange_rate = self._measure_exchange_rate()
        self._settled = self._settled_bits()

    def cost_of(self, point: Point) -> float:
        return self._forecast.cost(point, self._goal.costs[0])

    @property
    def allows_everything(self) -> bool:
        return not self._goal.minimized or self.cost * self._slack > getattr(self._goal.baseline, self._goal.minimized)

    def covers(self, point: Point) -> bool:
        """Whether the space holds a point with the same policy."""
        menu = self._survey.menu
        widths_open = all(point[knob.name] in self._open(knob) for knob in menu.knobs if not _is_switch(knob))
        return widths_open and menu.shape(point).int8 == menu.shape(point | self._settled).int8

    def _open(self, knob: LayerChoice) -> tuple[int, ...]:
        aimed = self.point[knob.name]
        useful = (
            option for option in knob.options if option == aimed or (knob.name, option) not in self._survey.useless
        )
        return (aimed,) if knob.name in self._settled else tuple(useful)

    def proposal(self, multiple: float) -> Point:
        """The solver's point with this multiple of the aim's damage. 0 is quantization alone."""
        damage = self._forecast.damage
        if multiple in (0, 1):
            return self.point if multiple else self._survey.menu.fullest(int8=True)
        return min(self._points, key=lambda point: abs(damage(point) - multiple * damage(self.point)))

    def space(self, hyperparameters: tuple[Choice | Range, ...], defaults: Point) -> Space:
        knobs = [replace(knob, options=self._open(knob)) for knob in self._survey.menu.knobs]
        knobs = [knob for knob in knobs if len(knob.options) > 1]
        layers = self._survey.menu.structure.layers
        whole = self._survey.menu.fullest(int8=True)
        described = np.array(
            [
                [
                    list(layers).index(knob.layer),
                    ("width", "density", "activation_bits", "bits").index(knob.kind),
                    knob.block is not None,
                    log(layers[knob.layer].outputs),
                    self.cost_of(whole | {knob.name: knob.options[-1]})
                    - self.cost_of(whole | {knob.name: knob.options[0]}),
                    log(self._survey.damage.shares[knob.name][knob.options[0]] + 1e-4),
                ]
                for knob in knobs
            ]
        ).reshape(len(knobs), 6)
        features = (described - described.min(0, initial=np.inf)) / (np.ptp(described, 0) + 1e-12) if knobs else []
        choices = [Choice(knob.name, knob.options, True, tuple(row)) for knob, row in zip(knobs, features, strict=True)]
        start = {knob.name: self.point[knob.name] for knob in knobs} | defaults
        return Space((*choices, *hyperparameters), start, lambda point: self._load(self.point | point))

    def verdict(self, trial: Trial) -> Verdict:
        """What the controller is told of a trial that has only been repaired."""
        measured, goal = self._standings.metrics(trial), self._goal
        forecast = self._forecast.score(Candidate(trial.point), self._core_seconds, trial.divergence)
        verdict = goal.judge(replace(measured, score=forecast))
        if goal.custom:
            return verdict
        reward = -log(max(trial.divergence or 0.0, LEAST_DIVERGENCE))
        if goal.minimized:
            # Half of a measured latency's say goes to the table, which no busy moment can mislead.
            cost = (getattr(measured, goal.minimized) * self._forecast.cost(trial.point, goal.minimized)) ** 0.5
            floor = self._forecast.cost(self.point, goal.minimized) / self._slack**2
            reward -= self._exchange_rate * log(max(cost, floor, 1e-9))
        excess = {name: amount for name, amount in verdict.excess.items() if name != "max_drop"}
        if goal.minimized:
            excess["aim"] = self._load(trial.point) - 1
        return Verdict(reward, excess)

    def _load(self, point: Point) -> float:
        beyond = (
            self._forecast.cost(point, self._goal.minimized) / self.cost / self._slack if self._goal.minimized else 0
        )
        return max(beyond, self._forecast.load(point))

    def _settled_bits(self) -> Point:
        """The layers whose precision is not worth a trial: the other one costs far more than it gains."""
        menu = self._survey.menu
        knobs = [knob for knob in menu.knobs if _is_switch(knob)]
        if len(self._goal.costs) > 1:
            return {}
        present = menu.shape(self.point).widths

        def regret(knob: LayerChoice) -> float:
            if knob.layer not in present:
                return inf
            other = self.point | {knob.name: next(bits for bits in knob.options if bits != self.point[knob.name])}
            damage = self._survey.damage
            costlier = log(self.cost_of(other) / self.cost)
            return log(damage(other) / damage(self.point)) + self._exchange_rate * costlier

        closed = sorted(knobs, key=regret)[_FEWEST_OPEN_BITS:]
        return {knob.name: self.point[knob.name] for knob in closed if regret(knob) > _OPEN_REGRET}

    def _measure_exchange_rate(self) -> float:
        """By how many percent damage grows, near the aim, for each percent of cost that is saved."""
        costs = np.log([self.cost_of(point) / self.cost for point in self._points])
        damages = np.log([self._forecast.damage(point) for point in self._points])
        near = np.abs(costs) < 0.2
        if np.ptp(costs[near]) < 0.02:
            return 3.0
        return float(np.clip(-np.polyfit(costs[near], damages[near], 1)[0], 1.0, 12.0))
