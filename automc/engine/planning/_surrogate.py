"""What a point would be worth after training, by all that the trials so far have shown."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from math import hypot, log1p, sqrt
from statistics import NormalDist, fmean, median

from automc.core import LEAST_DIVERGENCE, Cost, Metrics, Point, Trial
from automc.engine.planning._history import TrialHistory
from automc.engine.prepare._profiling import ModelProfile
from automc.reward import COSTS
from automc.search_spaces import RecoveryModel, solve

# Equally likely outcomes, in standard deviations.
_OUTCOMES = [NormalDist().inv_cdf((index + 0.5) / 9) for index in range(9)]
_DIVERGENCE_DOUBT, _LATENCY_DOUBT, _BYTES_DOUBT = 0.12, 0.02, 0.005
# A training step takes this many times as long as scoring, and shrinks more slowly than its MACs do.
TRAINING_TO_SCORING, _TIME_POWER = 4.5, 0.7
_RECENT = 100
_PASSES_WORTH, _PASSES_WORTH_AUGMENTED = 4, 16


@dataclass(frozen=True)
class Candidate:
    point: Point
    parent: Trial | None = None
    """A trained model to prune further, in place of the original."""


class Surrogate:
    def __init__(self, survey: ModelProfile, standings: TrialHistory) -> None:
        self._survey, self._standings, self._goal = survey, standings, standings.goal
        self._names = [knob.name for knob in survey.menu.knobs]
        scored = [
            trial for trial in standings.attempts if trial.divergence is not None and not standings.is_foreign(trial)
        ]
        repaired = [trial for trial in scored if trial.fidelity == "repaired"]
        self._repaired = {self._key(trial.point): trial for trial in repaired}
        self._damage = survey.damage.fitted([(trial.point, trial.divergence or 0.0) for trial in repaired])
        trained = [trial for trial in scored if trial.examples]
        self._recovery = RecoveryModel.fit(
            [
                (self.damage(trial.point), self._fresh(self._practice(trial)), trial.divergence or 0.0)
                for trial in trained
            ]
        )
        recent = [(trial.point, standings.metrics(trial)) for trial in scored[-_RECENT:]]
        self._costs = survey.costs.fitted([(point, metrics.latency_ms) for point, metrics in recent])
        self._scales: dict[Cost, float] = {
            cost: median([getattr(metrics, cost) / self._costs(point, cost) for point, metrics in recent] or [1.0])
            for cost in ("latency_ms", "size_bytes")
        }
        speeds = [
            trial.throughput * self._work(trial.point)
            for trial in sorted(trained, key=lambda trial: trial.seconds)[-2:]
            if trial.throughput
        ]
        self._speed = fmean(speeds or [1 / (TRAINING_TO_SCORING * survey.workload.baseline.seconds_per_example)])

    def damage(self, point: Point) -> float:
        """The divergence after repair: measured if it has been, else predicted."""
        trial = self._repaired.get(self._key(point))
        return (
            max(trial.divergence, LEAST_DIVERGENCE) if trial and trial.divergence is not None else self._damage(point)
        )

    def points(self, within: Point | None = None, around: Point | None = None) -> list[Point]:
        """The solver's best at every cost and the points already tried, cut from `within` and holding `around`."""
        menu = self._survey.menu
        shares = {
            knob.name: {
                option: self._damage.shares[knob.name][option]
                for option in knob.options
                if (within is None or knob.richness(option) <= knob.richness(within[knob.name]))
                and (
                    around is None
                    or option == around[knob.name]
                    or knob.richness(option) > knob.richness(around[knob.name])
                )
            }
            for knob in menu.knobs
        }
        widest = {name: max(options) for name, options in shares.items()}
        in_int8 = widest | {knob.name: max(shares[knob.name], key=knob.richness) for knob in menu.knobs}
        costs: list[Callable[[Point], float]] = [partial(self._costs, cost=cost) for cost in self._goal.costs]
        if len(self._goal.limits) > 1:
            costs.append(lambda point: sum(self._loads(point)))
        references = [widest, in_int8] if in_int8 != widest else [widest]
        solved = [menu.canonical(point) for cost in costs for point in solve(shares, cost, references)]
        tried = [dict(zip(self._names, key, strict=True)) for key in self._repaired]
        return solved + [point for point in tried if all(point[name] in shares[name] for name in shares)]

    def load(self, point: Point) -> float:
        """The largest share of a limit that the point is predicted to take."""
        return max(self._loads(point), default=0.0)

    def cost(self, point: Point, cost: Cost) -> float:
        return self._costs(point, cost) * self._scales.get(cost, 1)

    def score(self, candidate: Candidate, core_seconds: float, damage: float | None = None) -> float:
        point, parent, standings = candidate.point, candidate.parent, self._standings
        examples = core_seconds * self._speed / self._work(point) + self._inherited(candidate)
        drop = standings.toll(self._recovery(self.damage(point) if damage is None else damage, self._fresh(examples)))
        # A child answers much as its parent does, so it keeps its bad luck. Good luck would not count.
        return self._goal.score_after(drop - (min(standings.luck(parent), 0.0) if parent else 0.0))

    def _metrics(self, candidate: Candidate, core_seconds: float) -> Metrics:
        point, score, standings = candidate.point, self.score(candidate, core_seconds), self._standings
        predicted = self._costs.metrics(point, score)
        latency = predicted.latency_ms * self._scales["latency_ms"]
        if tried := self._repaired.get(self._key(point)):
            measured = standings.metrics(tried)
            return replace(measured, score=score, latency_ms=sqrt(latency * measured.latency_ms))
        return replace(
            predicted, latency_ms=latency, size_bytes=round(predicted.size_bytes * self._scales["size_bytes"])
        )

    def choose(self, candidates: Iterable[Candidate], core_seconds: float, to_beat: Trial | None = None) -> Candidate:
        """The one with the greatest expected gain over `to_beat`. A miss gains nothing, so this leaves a margin."""
        incumbent = self._goal.judge(self._standings.metrics(to_beat) if to_beat else self._goal.baseline)

        def worth(candidate: Candidate) -> tuple[float, ...]:
            likely = self._metrics(candidate, core_seconds)
            verdicts = [self._goal.judge(self._worse(likely, deviations)) for deviations in _OUTCOMES]
            gains = [max(verdict.reward - incumbent.reward, 0.0) * verdict.met * incumbent.met for verdict in verdicts]
            miss, reward = fmean(verdict.miss for verdict in verdicts), fmean(verdict.reward for verdict in verdicts)
            return fmean(gains), -miss, reward, -self._goal.drop(likely.score)

        return max(candidates, key=worth)

    def _worse(self, metrics: Metrics, deviations: float) -> Metrics:
        drop = self._goal.drop(metrics.score)
        # The closer a model is to the original, the fewer answers are left to chance.
        chance = min(self._standings.standard_error / 2, sqrt(max(drop, 0.0) * self._standings.standard_error))
        return replace(
            metrics,
            score=self._goal.score_after(drop + deviations * hypot(chance, _DIVERGENCE_DOUBT * drop)),
            latency_ms=metrics.latency_ms * (1 + deviations * _LATENCY_DOUBT),
            size_bytes=round(metrics.size_bytes * (1 + deviations * _BYTES_DOUBT)),
        )

    def _key(self, point: Point) -> tuple[int, ...]:
        return tuple(point[name] for name in self._names)

    def _loads(self, point: Point) -> list[float]:
        return [self.cost(point, COSTS[name]) / limit for name, limit in self._goal.limits.items()]

    def _work(self, point: Point) -> float:
        return (self._survey.costs(point, "macs") / max(self._goal.baseline.macs, 1)) ** _TIME_POWER

    def _fresh(self, examples: float) -> float:
        """Later passes over the same data teach less and less."""
        train = self._survey.workload.subject.train
        worth = len(train) * (_PASSES_WORTH_AUGMENTED if train.augmentations else _PASSES_WORTH)
        return worth * log1p(examples / worth)

    def _practice(self, trial: Trial) -> float:
        """The examples that would have taught it as much, had it been trained in one go."""
        parent = None if trial.parent is None else self._standings.trials[trial.parent]
        return trial.examples - (parent.examples if parent else 0) + self._inherited(Candidate(trial.point, parent))

    def _inherited(self, candidate: Candidate) -> float:
        """The more that is cut from a parent, the less of its training carries over."""
        if candidate.parent is None:
            return 0.0
        share = min(self._damage(candidate.parent.point) / self._damage(candidate.point), 1.0)
        return 0.9 * share**2 * self._practice(candidate.parent)
