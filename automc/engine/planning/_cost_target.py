from dataclasses import replace
from functools import cached_property
from math import inf, log, sqrt

import numpy as np

from automc.core import FLOAT_BITS, INT8, LEAST_DIVERGENCE, Choice, Origin, Point, Range, Space, Trial, Verdict
from automc.engine.planning._history import TrialHistory
from automc.engine.planning._profile import ModelProfile, ProblemSize
from automc.engine.planning._screen import Screen
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.search_spaces import CompressionChoice, FormatChoice, WidthChoice
from automc.surrogates import priors

# The layers' precisions that are always left to the controller, and the regret below which others are too.
_FEWEST_OPEN_PRECISIONS, _OPEN_REGRET = 3, 0.01


class CostTarget:
    """The goal as a problem that untrained trials can answer: the least divergence near the cost that is in reach."""

    def __init__(
        self, profile: ModelProfile, size: ProblemSize, history: TrialHistory, core_seconds: float, slack: float
    ) -> None:
        """`core_seconds` is the training that the winner will get. A point may cost `slack` times the target."""
        self._profile, self._space, self._history, self._goal = profile, profile.space, history, history.goal
        self._core_seconds, self._slack = core_seconds, slack
        self._surrogate = Surrogate(profile, size, history, trains=core_seconds > 0)
        self._points = self._surrogate.points()
        self.point = self._surrogate.choose(map(Candidate, self._points), core_seconds, self._in_hand()).point
        self.cost = self.cost_of(self.point)
        self._elasticity = self._measure_elasticity()
        self._precisions = [each for each in self._space.formats if each.options == (INT8, FLOAT_BITS)]
        self._settled = self._settled_precisions()

    @property
    def allows_everything(self) -> bool:
        return not self._goal.minimized or self.cost * self._slack > getattr(self._goal.baseline, self._goal.minimized)

    @cached_property
    def screen(self) -> Screen:
        """It leaves the settings as they are: an untrained trial misjudges what they trade against cuts."""
        options = {each.name: self._open(each) for each in (*self._space.widths, *self._space.formats)}
        elasticity = self._elasticity if self._goal.minimized else 0.0
        return Screen(self._surrogate.divergence_model, options, self.point, self._load, elasticity, self._slack**-3)

    def cost_of(self, point: Point) -> float:
        return self._surrogate.cost(point, self._goal.costs[0])

    def proposal(self, multiple: float) -> Point:
        """The solver's point with this multiple of the target's divergence. 0 is quantization alone."""
        if multiple == 0:
            return self._space.unpruned(int8=True)
        if multiple == 1:
            return self.point
        divergence = self._surrogate.lasting_divergence
        wanted = multiple * divergence(self.point)
        return min(self._points, key=lambda point: abs(divergence(point) - wanted))

    def without_cuts(self) -> Point:
        """The unpruned point whose settings come nearest to the target's cost. It tells their harm from the cuts'."""
        point = self._space.unpruned(int8=True)
        for choice in self._space.settings:
            others = [point | {choice.name: option} for option in choice.options]
            point = min(others, key=lambda other: abs(log(self.cost_of(other) / self.cost)))
        return point

    def without_settings(self, share: float) -> Point:
        """The solver's cuts that by themselves leave about this share of the unpruned model's cost."""
        untouched = {choice.name: choice.uncompressed for choice in self._space.settings}
        wanted = share * self.cost_of(self._space.unpruned(int8=True))
        cuts = [point | untouched for point in self._points]
        return min(cuts, key=lambda point: abs(log(self.cost_of(point) / wanted)))

    def covers(self, point: Point) -> bool:
        """Whether the controller's space holds a point with the same policy."""
        precisions = {choice.name for choice in self._precisions}
        others = (choice for choice in self._space.choices if choice.name not in precisions)
        if any(point.get(choice.name) not in self._open(choice) for choice in others):
            return False
        return self._space.architecture(point).int8 == self._space.architecture(point | self._settled).int8

    def controller_space(self, hyperparameters: tuple[Choice | Range, ...], defaults: Point) -> Space:
        choices = [replace(choice, options=self._open(choice)) for choice in self._space.choices]
        choices = [choice for choice in choices if len(choice.options) > 1]
        dimensions = [
            Choice(choice.name, choice.options, True, features)
            for choice, features in zip(choices, self._features(choices), strict=True)
        ]
        start = {choice.name: self.point[choice.name] for choice in choices} | defaults
        return Space((*dimensions, *hyperparameters), start, lambda point: self._load(self.point | point))

    def verdict(self, trial: Trial) -> Verdict:
        """The proxy reward that the controller is told for an untrained trial."""
        measured, goal, surrogate = self._history.metrics(trial), self._goal, self._surrogate
        forecast = surrogate.score(Candidate(trial.point), self._core_seconds, trial.divergence)
        verdict = goal.judge(replace(measured, score=forecast))
        if goal.custom:
            return verdict
        reward = -log(max(trial.divergence or 0.0, LEAST_DIVERGENCE) * surrogate.persistence(trial.point))
        excess = {name: amount for name, amount in verdict.excess.items() if name != "max_drop"}
        if goal.minimized:
            # The geometric mean of the measured and the predicted cost is steadier on a busy machine.
            cost = sqrt(getattr(measured, goal.minimized) * surrogate.cost(trial.point, goal.minimized))
            floor = surrogate.cost(self.point, goal.minimized) / self._slack**2
            reward -= self._elasticity * log(max(cost, floor, 1e-9))
            excess["aim"] = self._load(trial.point) - 1
        return Verdict(reward, excess)

    def _in_hand(self) -> Trial | None:
        """The best model that needs no training, such as plain int8. Only what beats it can be the target."""
        history = self._history
        untrained = [
            trial
            for trial in history.attempts
            if trial.origin in (Origin.INT8, Origin.SOLVER) and not trial.examples and not trial.estimate
        ]
        return max(
            (each for each in untrained if each.met and not history.is_foreign(each)), key=history.rank, default=None
        )

    def _open(self, choice: CompressionChoice) -> tuple[int, ...]:
        """The options that the controller may take."""
        own = self.point[choice.name]
        if choice.name in self._settled:
            return (own,)
        return tuple(each for each in choice.options if each == own or (choice.name, each) not in self._profile.useless)

    def _features(self, choices: list[CompressionChoice]) -> list[tuple[float, ...]]:
        """What a learning controller is told of each choice, scaled to [0, 1]."""
        if not choices:
            return []
        layers, whole = self._space.structure.layers, self._space.unpruned(int8=True)
        places = {name: at for at, name in enumerate(layers)}
        kinds = ("setting", "width", "density", "activation_bits", "bits", "factors")
        rows = []
        for choice in choices:
            place, width = -1, 1
            if isinstance(choice, WidthChoice | FormatChoice):
                place, width = places[choice.layer], layers[choice.layer].outputs
            removes_block = isinstance(choice, WidthChoice) and choice.block is not None
            least, most = (self.cost_of(whole | {choice.name: choice.options[end]}) for end in (0, -1))
            sensitivity = self._profile.divergence.sensitivities[choice.name][choice.options[0]]
            rows.append(
                [place, kinds.index(choice.kind), removes_block, log(width), most - least, log(sensitivity + 1e-4)]
            )
        table = np.array(rows)
        return [tuple(row) for row in (table - table.min(0)) / (np.ptp(table, 0) + 1e-12)]

    def _load(self, point: Point) -> float:
        load = self._surrogate.load(point)
        if self._goal.minimized:
            return max(load, self._surrogate.cost(point, self._goal.minimized) / self.cost / self._slack)
        return load

    def _settled_precisions(self) -> Point:
        """The layers whose precision is not worth a trial: the other one costs far more than it gains."""
        if len(self._goal.costs) > 1:
            return {}
        present, divergence = self._space.architecture(self.point).widths, self._profile.divergence

        def regret(choice: FormatChoice) -> float:
            if choice.layer not in present:
                return inf
            other = self.point | {choice.name: FLOAT_BITS if self.point[choice.name] == INT8 else INT8}
            costlier = log(self.cost_of(other) / self.cost)
            return log(divergence(other) / divergence(self.point)) + self._elasticity * costlier

        regrets = {choice.name: regret(choice) for choice in self._precisions}
        others = sorted(regrets, key=regrets.__getitem__)[_FEWEST_OPEN_PRECISIONS:]
        return {name: self.point[name] for name in others if regrets[name] > _OPEN_REGRET}

    def _measure_elasticity(self) -> float:
        """By how many percent divergence grows, near the target, for each percent of cost that is saved."""
        costs = np.log([self.cost_of(point) / self.cost for point in self._points])
        divergences = np.log([self._surrogate.lasting_divergence(point) for point in self._points])
        near = np.abs(costs) < 0.2
        if np.ptp(costs[near]) < 0.02:
            return priors.ELASTICITY
        return float(
            np.clip(-np.polyfit(costs[near], divergences[near], 1)[0], priors.LEAST_ELASTICITY, priors.MOST_ELASTICITY)
        )
