"""What a point would be worth after training, by all that the trials so far have shown."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import ceil, hypot, log1p, prod, sqrt
from statistics import NormalDist, fmean, median

from automc.core import INT8, LEAST_DIVERGENCE, Cost, Forecast, Metrics, Point, Trial
from automc.engine.planning._history import TrialHistory
from automc.engine.planning._profile import ModelProfile, ProblemSize
from automc.reward import COSTS
from automc.search_spaces import CompressionChoice, Prices, pareto_front, price_options, solve
from automc.surrogates import DivergenceModel, FineTune, RecoveryModel, priors

# Equally likely outcomes, in standard deviations.
_QUANTILES = [NormalDist().inv_cdf((index + 0.5) / 9) for index in range(9)]
_RECENT_TRIALS = 100
# A forecast is this many times less sure until a long fine-tune has shown what training wins back. That makes the
# first round careful, which pays: a round that meets the goal is built on, and one that cuts too much is lost.
_BEFORE_A_ROUND = 3.0
# The length of fine-tune for which cuts and settings are weighed against each other.
_TYPICAL_EXAMPLES = 15_000
# Pricing every option near a point costs options × layers. Beyond this, the prices of the unpruned model must do.
_MOST_PRICING_WORK = 60_000
_MOST_COMBINED_SETTINGS, _POINTS_FOR_EACH = 32, 40


@dataclass(frozen=True)
class Candidate:
    """A point that could be fine-tuned."""

    point: Point
    parent: Trial | None = None
    """A trained model to prune further, in place of the original."""


class Surrogate:
    """The cost, divergence, recovery and score-drop models together, fitted to the history."""

    def __init__(self, profile: ModelProfile, size: ProblemSize, history: TrialHistory, trains: bool = True) -> None:
        self._profile, self._space, self._size = profile, profile.space, size
        self._history, self._goal, self._trains = history, history.goal, trains
        scored = [trial for trial in history.attempts if trial.divergence is not None and not history.is_foreign(trial)]
        untrained = [trial for trial in scored if trial.fidelity == "repaired"]
        trained = self._best_of_each([trial for trial in scored if trial.examples])
        self._untrained = {self._key(trial.point): trial for trial in untrained}
        observed = [(trial.point, trial.divergence or 0.0) for trial in untrained]
        self._divergence = self._prior_divergence().fitted(observed)
        unmixed = [(point, divergence) for point, divergence in observed if not self._is_mixed(point)]
        knows_cuts = any(self._is_cut(point) for point, _ in unmixed)
        knows_settings = any(self._has_settings(point) for point, _ in unmixed)
        self._ignores_mixed_trials = trains and knows_cuts and knows_settings
        if self._ignores_mixed_trials:
            # Cuts shrink the logits that a small image inflates, so together they diverge less than they harm.
            self._divergence = self._divergence.fitted(unmixed)
        self.fine_tunes = [
            (self._fine_tune(trial.point, self._equivalent_examples(trial)), trial.divergence or 0.0)
            for trial in trained
        ]
        """What the recovery model is fitted to."""
        self._recovery = RecoveryModel.fit(self.fine_tunes, history.priors.recovery)
        self._excess_when_trained = self._measure_excess(trained)
        recent = [(trial.point, history.metrics(trial)) for trial in scored[-_RECENT_TRIALS:]]
        self._costs = profile.costs.fitted([(point, metrics.latency_ms) for point, metrics in recent])
        self._scales: dict[Cost, float] = {
            cost: median([getattr(metrics, cost) / self._costs(point, cost) for point, metrics in recent] or [1.0])
            for cost in ("latency_ms", "size_bytes")
        }
        rounds = [trial for trial in trained if trial.fidelity == "long"]
        self._a_round_has_met_the_goal = any(trial.met for trial in rounds)
        self._misses = [
            (trial, self._divergence(trial.point), self._shortfall(trial))
            for trial in filter(history.loses_too_much, rounds)
        ]
        self._deviation = priors.FORECAST_DROP_DEVIATION * (1 if rounds else _BEFORE_A_ROUND)
        longest = sorted(rounds or trained, key=lambda trial: trial.seconds)[-2:]
        speeds = [trial.throughput * self._training_work(trial.point) for trial in longest if trial.throughput]
        self._speed = fmean(speeds or [1 / (priors.TRAINING_TO_SCORING * size.seconds_per_example)])
        """The examples a second that a core would train the unpruned model on."""

    @property
    def divergence_model(self) -> DivergenceModel:
        return self._divergence

    def divergence(self, point: Point) -> float:
        """Before training: measured if it has been, else predicted."""
        trial = self._untrained.get(self._key(point))
        if trial is None or trial.divergence is None:
            return self._divergence(point)
        if self._ignores_mixed_trials and self._is_mixed(point):
            return max(trial.divergence, self._divergence(point))
        return max(trial.divergence, LEAST_DIVERGENCE)

    def lasting_divergence(self, point: Point) -> float:
        """The divergence before training, weighted by how hard its kind is to train away."""
        return self.divergence(point) * self.persistence(point)

    def persistence(self, point: Point) -> float:
        """The divergence of cuts that would leave as much after training as a unit of this point's."""
        if not self._trains:
            return 1.0
        return self._recovery.persistence(self._divergence.share_of_settings(point), _TYPICAL_EXAMPLES)

    def cost(self, point: Point, cost: Cost) -> float:
        return self._costs(point, cost) * self._scales.get(cost, 1)

    def load(self, point: Point) -> float:
        """The largest share of a limit that the point is predicted to take."""
        return max(self._loads(point), default=0.0)

    def score(self, candidate: Candidate, core_seconds: float, divergence: float | None = None) -> float:
        """After so much training. `divergence` is that before it, where a trial has just measured it."""
        examples = min(core_seconds * self._speed / self._training_work(candidate.point), self._size.most_examples)
        fine_tune = self._fine_tune(candidate.point, examples + self._inherited(candidate))
        if divergence is not None:
            fine_tune = fine_tune._replace(divergence=divergence)
        drop = self._history.expected_drop(self._recovery(fine_tune))
        if fine_tune.examples:
            drop *= self._excess_when_trained
        return self._goal.score_after(drop + self._shared_shortfall(candidate))

    def forecast(self, candidate: Candidate, core_seconds: float) -> Forecast:
        return self._goal.forecast(self._metrics(candidate, core_seconds))

    def points(self, within: Point | None = None, around: Point | None = None) -> list[Point]:
        """The solver's best at every cost and the points already tried, cut from `within` and holding `around`."""
        allowed = {
            choice.name: {
                option: self._divergence.sensitivities[choice.name][option]
                for option in choice.options
                if _lies_between(choice, option, around, within)
            }
            for choice in self._space.choices
        }
        solved = [point for cost in self._goal.costs for point in self._solve(allowed, cost)]
        if len(self._goal.limits) > 1:
            solved += self._solve(allowed, None)
        tried = [dict(zip(allowed, key, strict=True)) for key in self._untrained]
        return solved + [point for point in tried if all(point[name] in allowed[name] for name in allowed)]

    def choose(self, candidates: Iterable[Candidate], core_seconds: float, to_beat: Trial | None = None) -> Candidate:
        """The one with the greatest expected improvement on `to_beat`. A miss gains nothing, which leaves a margin."""
        incumbent = self._goal.judge(self._history.metrics(to_beat) if to_beat else self._goal.baseline)

        def worth(candidate: Candidate) -> tuple[float, ...]:
            likely = self._metrics(candidate, core_seconds)
            verdicts = [self._goal.judge(self._worse(likely, deviations)) for deviations in _QUANTILES]
            # Until some model meets the goal, only the nearness to it counts.
            gains = [verdict.reward - incumbent.reward for verdict in verdicts if verdict.met and incumbent.met]
            improvement = sum(gain for gain in gains if gain > 0) / len(verdicts)
            # A small chance of a vast speed-up can outweigh all else, and leave the search with no trained model.
            if not self._a_round_has_met_the_goal and not self._goal.judge(likely).met:
                improvement = 0.0
            miss, reward = fmean(verdict.miss for verdict in verdicts), fmean(verdict.reward for verdict in verdicts)
            return improvement, -miss, reward, -self._goal.drop(likely.score)

        return max(candidates, key=worth)

    def _solve(self, allowed: Prices, cost: Cost | None) -> list[Point]:
        """The Pareto front against one cost, or with None against the summed shares of all the limits."""
        space = self._space
        cost_of: Callable[[Point], float] = (
            partial(self._costs, cost=cost) if cost else lambda point: sum(self._loads(point))
        )
        # A setting multiplies the cost of all the rest, which a knapsack cannot express, so each meets the front.
        settings = {choice.name: allowed[choice.name] for choice in space.settings}
        if prod(map(len, settings.values())) > _MOST_COMBINED_SETTINGS:
            settings = {}
        rest = {name: options for name, options in allowed.items() if name not in settings}

        is_large = sum(map(len, rest.values())) * len(space.structure.layers) > _MOST_PRICING_WORK
        if cost and is_large:
            front = solve(rest, cost_of, [self._costs.prices(cost, int8) for int8 in (False, True)], refine=False)
        else:
            references = self._references(rest)
            prices = [price_options(rest, cost_of, each) for each in references]
            # Layers' latencies add up well enough for the knapsack alone.
            start = None if cost == "latency_ms" or is_large else references[-1]
            front = solve(rest, cost_of, prices, start=start)
        front = [space.canonical(point) for point in front]
        if not settings:
            return front
        step = ceil(len(front) / _POINTS_FOR_EACH)
        combinations = [dict(zip(settings, options, strict=True)) for options in product(*settings.values())]
        # A setting may be all that is needed, so the thinning must not lose the uncut model.
        thinned = [*front[::-step], space.canonical(self._references(rest)[-1])]
        combined = [combination | point for combination in combinations for point in thinned]
        return pareto_front(combined, cost_of, lambda point: self._divergence(point) * self.persistence(point))

    def _references(self, allowed: Prices) -> list[Point]:
        """The least compressed points, in float and in int8."""
        in_float = {name: max(options) for name, options in allowed.items()}
        in_int8 = in_float | {
            choice.name: max(allowed[choice.name], key=choice.capacity) for choice in self._space.formats
        }
        return [in_float] if in_int8 == in_float else [in_float, in_int8]

    def _metrics(self, candidate: Candidate, core_seconds: float) -> Metrics:
        point, score = candidate.point, self.score(candidate, core_seconds)
        predicted = self._costs.metrics(point, score)
        latency = predicted.latency_ms * self._scales["latency_ms"]
        if tried := self._untrained.get(self._key(point)):
            measured = self._history.metrics(tried)
            return replace(measured, score=score, latency_ms=sqrt(latency * measured.latency_ms))
        size = round(predicted.size_bytes * self._scales["size_bytes"])
        return replace(predicted, latency_ms=latency, size_bytes=size)

    def _worse(self, metrics: Metrics, deviations: float) -> Metrics:
        drop, error = self._goal.drop(metrics.score), self._history.standard_error
        # The closer a model is to the original, the fewer answers are left to chance.
        chance = min(error / 2, sqrt(max(drop, 0.0) * error))
        if self._goal.out_of_100:
            # A baseline that is nearly perfect has a small error, but the count of new mistakes varies all the same.
            counting = sqrt(max(drop, 0.0) * 100 / self._size.validation_examples)
            chance = max(chance, priors.FORECAST_COUNTING_NOISE * counting)
        return replace(
            metrics,
            score=self._goal.score_after(drop + deviations * hypot(chance, self._deviation * drop)),
            latency_ms=metrics.latency_ms * (1 + deviations * priors.FORECAST_LATENCY_DEVIATION),
            size_bytes=round(metrics.size_bytes * (1 + deviations * priors.FORECAST_SIZE_DEVIATION)),
        )

    def _prior_divergence(self) -> DivergenceModel:
        """The probes only simulate int8. Together they can do no more harm than the real int8 file has shown."""
        prior, int8 = self._profile.divergence, self._history.int8
        if int8 is None or int8.divergence is None:
            return prior
        names = [choice.name for choice in self._space.formats if choice.kind == "bits"]
        return prior.with_total_at_most(dict.fromkeys(names, INT8), max(int8.divergence, LEAST_DIVERGENCE))

    def _best_of_each(self, trained: list[Trial]) -> list[Trial]:
        """Of fine-tunes that differ only in their hyperparameters, the best: later ones will train as it did."""
        worst_first = sorted(trained, key=lambda trial: -(trial.divergence or 0.0))
        return list({(trial.fidelity, trial.parent, self._key(trial.point)): trial for trial in worst_first}.values())

    def _measure_excess(self, trained: list[Trial]) -> float:
        """By what factor fine-tuned models lose more than their divergence foretells, if they do.

        Training first removes the divergence that changes no answers, so what remains can cost more.
        """
        history = self._history
        scored = [trial for trial in trained if trial.fidelity == "long" and trial.metrics]
        prior = priors.TRAINED_DROP_PRIOR * history.standard_error
        expected = sum(history.expected_drop(trial.divergence or 0.0) for trial in scored)
        return max((sum(map(history.drop, scored)) + prior) / (expected + prior), 1.0)

    def _shared_shortfall(self, candidate: Candidate) -> float:
        """The points that it will probably lose beyond the curve, since a model that answers much alike did.

        Such are its parent, and the rounds that missed the goal, as far as it is cut as deeply as they were.
        """
        point, settings = candidate.point, [choice.name for choice in self._space.settings]
        shared = [(candidate.parent, self._shortfall(candidate.parent))] if candidate.parent else []
        if self._misses:
            own = self._divergence(point)
            shared += [(miss, min(own / theirs, 1.0) ** 2 * shortfall) for miss, theirs, shortfall in self._misses]
        alike = [each for trial, each in shared if all(trial.point.get(name) == point.get(name) for name in settings)]
        return max([0.0, *alike])

    def _shortfall(self, trial: Trial) -> float:
        """The points that a trial lost beyond the curve, less those that `_measure_excess` explains."""
        explained = (self._excess_when_trained - 1) * self._history.expected_drop(trial.divergence or 0.0)
        return -self._history.residual(trial) - explained / 2

    def _is_cut(self, point: Point) -> bool:
        cuts = (*self._space.widths, *self._space.factors)
        return any(point.get(each.name, each.uncompressed) != each.uncompressed for each in cuts)

    def _has_settings(self, point: Point) -> bool:
        return any(point.get(each.name, each.uncompressed) != each.uncompressed for each in self._space.settings)

    def _is_mixed(self, point: Point) -> bool:
        return self._is_cut(point) and self._has_settings(point)

    def _key(self, point: Point) -> tuple[int, ...]:
        return tuple(point.get(choice.name, choice.uncompressed) for choice in self._space.choices)

    def _loads(self, point: Point) -> list[float]:
        return [self.cost(point, COSTS[name]) / limit for name, limit in self._goal.limits.items()]

    def _training_work(self, point: Point) -> float:
        """The time of a training step, as a share of the unpruned model's."""
        return (self._profile.costs(point, "macs") / max(self._goal.baseline.macs, 1)) ** priors.TRAINING_TIME_POWER

    def _fine_tune(self, point: Point, examples: float) -> FineTune:
        # Later passes over the same data teach less and less.
        useful = self._size.useful_examples
        useful *= min(priors.USEFUL_EXAMPLES_IN_FEW_BITS / useful, 1.0) ** self._space.share_in_few_bits(point)
        return FineTune(
            self.divergence(point), useful * log1p(examples / useful), self._divergence.share_of_settings(point)
        )

    def _equivalent_examples(self, trial: Trial) -> float:
        """Those that would have taught it as much, had it been trained in one go."""
        if trial.parent is None:
            return trial.examples
        parent = self._history.trials[trial.parent]
        return trial.examples - parent.examples + self._inherited(Candidate(trial.point, parent))

    def _inherited(self, candidate: Candidate) -> float:
        """The more that is cut from a parent, the less of its training carries over."""
        if candidate.parent is None:
            return 0.0
        share = min(self._divergence(candidate.parent.point) / self._divergence(candidate.point), 1.0)
        point, inherited = candidate.point, priors.INHERITED_TRAINING
        # Any change to its layers has them rounded anew.
        layers, in_few_bits = (*self._space.widths, *self._space.formats), self._space.share_in_few_bits(point)
        if in_few_bits and any(point.get(each.name) != candidate.parent.point.get(each.name) for each in layers):
            inherited += (priors.INHERITED_TRAINING_IN_FEW_BITS - inherited) * in_few_bits
        return inherited * share**2 * self._equivalent_examples(candidate.parent)


def _lies_between(choice: CompressionChoice, option: int, least: Mapping[str, int] | None, most: Point | None) -> bool:
    if most and not choice.can_follow(option, most.get(choice.name, choice.uncompressed)):
        return False
    return not least or option == least[choice.name] or choice.capacity(option) > choice.capacity(least[choice.name])
