"""Simulated searches: the real planners, on a made-up model whose optimum is known, with a made-up clock.

The model's true laws differ from the surrogates' priors and from the sensitivities that the planners are given.
"""

import heapq
import itertools
import math
import random
from dataclasses import dataclass, replace

from automc.config import load_config
from automc.core import Block, Checkpoint, Layer, Manifest, Metrics, Origin, PruningPlan, Structure, Trial
from automc.engine.planning import (
    BASELINE,
    Clock,
    FineTunePlanner,
    ModelProfile,
    Placement,
    ProblemSize,
    SearchPlanner,
    TimeBudget,
    TrialHistory,
    TrialRequest,
)
from automc.reward import Goal
from automc.search_spaces import REMOVED, CompressionChoice, CompressionSpace, FormatChoice, WidthChoice
from automc.surrogates import CostModel, DivergenceModel

HARDWARE, SCORE, STANDARD_ERROR = "simulated", 92.0, 0.5
SIZE = ProblemSize(30_000, 2_000, 2_000, True, seconds_per_example=0.001, trial_seconds=2.0)
SIDES = (96, 128, 160, 192, 224)
ONE_CORE = Placement(1, 1)
RAY_TRAIN_START_SECONDS = 25.0


class MadeUpModel:
    """A stem and some removable blocks of one layer each, perhaps with a choice of resolution."""

    size = SIZE

    def __init__(self, seed, blocks=6, resolution=False, fragility=1.0, hides_cuts=False):
        """`fragility` multiplies the points that a divergence costs.

        With `hides_cuts`, an untrained model at a lower resolution diverges no more for being cut.
        """
        draw, self.fragility, self.hides_cuts = random.Random(seed), fragility, hides_cuts
        names = ["stem", *(f"block{at}" for at in range(blocks))]
        layers = {name: Layer(name, 32, 32, 1, (3, 3), (1, 1), (8, 8), 1, 1.0, None, ()) for name in names}
        removable = {name: Block(name, (name,), PruningPlan()) for name in names[1:]}
        structure = Structure(layers, {}, removable, frozenset(), {}, {}, {})
        choices = [FormatChoice(f"{name}.bits", (8, 32), name, "bits") for name in names]
        choices += [WidthChoice(f"{name}.kept", (REMOVED, 1), name, block=name) for name in removable]
        self.milliseconds = {name: draw.uniform(0.5, 2.0) for name in removable} | {"stem": 3.0}
        self.sensitivities = {f"{name}.bits": {8: 1e-4, 32: 0.0} for name in names}
        self.sensitivities |= {f"{name}.kept": {REMOVED: draw.lognormvariate(-1.9, 0.6), 1: 0.0} for name in removable}
        if resolution:
            areas = {side: (side / 224) ** 2 for side in SIDES}
            choices.insert(
                0,
                CompressionChoice(
                    "resolution", SIDES, cost_factors={"latency_ms": areas, "macs": areas}, reversible=True
                ),
            )
            self.sensitivities["resolution"] = {side: 0.5 * math.log(224 / side) ** 2 for side in SIDES}
        self.space = CompressionSpace(structure, tuple(choices))
        self.baseline = Metrics(SCORE, self.latency({}), 9 * 32 * 32 * 64 * len(names), 9 * 32 * 32 * len(names), 10**6)
        self.costs = CostModel(self.space, self.baseline, self.table)
        self.measured_sensitivities = {}
        for name, options in self.sensitivities.items():
            error = draw.lognormvariate(0, 0.25)
            self.measured_sensitivities[name] = {option: error * each for option, each in options.items()}

    def table(self, architecture):
        return sum(self.milliseconds[name] * (0.4 if name in architecture.int8 else 1) for name in architecture.widths)

    def latency(self, point):
        """Resizing saves less than the MACs say."""
        return self.table(self.space.architecture(point)) * (point.get("resolution", 224) / 224) ** 1.7

    def divergence(self, point, examples=0):
        untrained = 1.3 * sum(self.sensitivities[name].get(option, 0.0) for name, option in self._own(point)) ** 1.1
        if not examples:
            share = self._share_of_resolution(point)
            return untrained * share if self.hides_cuts and share else untrained
        # Training mends much of a change of resolution at once, and then little more.
        share, trained = self._share_of_resolution(point), 1 + examples / 2000
        return untrained * (share * 0.45 * trained**-0.12 + (1 - share) * trained**-0.33)

    def drop(self, divergence):
        return self.fragility * 12 * divergence**1.1

    def throughput(self, point):
        """Examples a second, for each core."""
        return 200 * (self.latency(self.space.unpruned(int8=True)) / self.latency(point | self._all_int8())) ** 0.7

    def threads_worth(self, cores):
        """How many times as fast as one core so many train."""
        return cores

    def best_speedup(self, max_drop, core_seconds):
        """By brute force, for a fine-tune of so many seconds."""
        free = [*self.space.settings, *self.space.widths]
        points = (
            self._all_int8() | {choice.name: option for choice, option in zip(free, options, strict=True)}
            for options in itertools.product(*(choice.options for choice in free))
        )
        return max(
            self.baseline.latency_ms / self.latency(point)
            for point in points
            if self.drop(self.divergence(point, core_seconds * self.throughput(point))) <= max_drop
        )

    def profile(self):
        settings = frozenset(choice.name for choice in self.space.settings)
        divergence = DivergenceModel(self.measured_sensitivities, settings=settings)
        return ModelProfile(self.space, self.costs, divergence)

    def _share_of_resolution(self, point):
        own = {name: self.sensitivities[name][option] for name, option in self._own(point)}
        return own.get("resolution", 0.0) / max(sum(own.values()), 1e-9)

    def _all_int8(self):
        return {choice.name: 8 for choice in self.space.formats}

    def _own(self, point):
        return [(name, option) for name, option in point.items() if name in self.sensitivities]


class Killed(Exception):
    pass


@dataclass
class Simulation:
    """One invocation of a search. Another with the same `log` resumes it."""

    model: MadeUpModel
    settings: dict
    seed: int = 0
    cores: int = 2
    noise: float = 1.0
    failure_rate: float = 0.0
    killed_at: float = math.inf
    now: float = 0.0

    def __post_init__(self):
        self.config = load_config({"search": {"time": "5m", "trials": None}, "goal": {"max_drop": 2}} | self.settings)
        self.clock = Clock(self.config.search.time, self.now, lambda: self.now)
        self.history = TrialHistory(Goal(self.config.goal, self.model.baseline), HARDWARE, STANDARD_ERROR, distils=True)
        self.budget = TimeBudget(self.config, self.model.size, self.history, self.clock, self.cores, compresses=True)
        self.requests, self._draw = [], random.Random(self.seed)

    def resumed(self, **settings):
        """A new invocation, which knows only what this one would have left on disk."""
        later = replace(self, settings=self.settings | settings, seed=self.seed + 1, killed_at=math.inf)
        later.history.add(self.history.trials.values(), with_models=self.history.kept)
        later.history.offer_checkpoint(self.history.checkpoint)
        later.clock.resume(self.clock.spent(), self.clock.phases())
        return later

    def start(self, with_int8=True):
        """Records the baseline and plain int8, as the engine does before it plans."""
        space, baseline = self.model.space, self.model.baseline
        untouched = Trial(
            BASELINE, "completed", "untouched", space.policy({}), origin=Origin.BASELINE, metrics=baseline
        )
        untouched = replace(untouched, divergence=0.0, hardware=HARDWARE, baseline_latency_ms=baseline.latency_ms)
        point = space.plain_int8() or space.unpruned()
        int8 = self._result(
            TrialRequest(self.history.new_number(), "repaired", space.policy(point), Origin.INT8, point)
        )
        self.history.add([untouched, int8] if with_int8 else [untouched], with_models=[BASELINE, int8.number])
        return self

    def search(self):
        profile = self.model.profile()
        if not self.history.trials:
            self.start(with_int8=bool(self.model.space.formats))
        exploring, finishing = self.placements()
        planner = SearchPlanner(profile, self.budget, exploring, self.budget.training_cores(finishing))
        try:
            self.clock.enter("search")
            if not self.history.checkpoint:
                self.run(planner, exploring)
            self.clock.enter("finish")
            if self.budget.has_finish and not planner.only_fails:
                self.run(FineTunePlanner(profile, self.budget, finishing, planner.best_hyperparameters()), finishing)
        except Killed:
            pass
        return self

    def placements(self):
        """For exploring, and for the long fine-tune."""
        return Placement(self.cores, 1), Placement(1, self.cores)

    def run(self, planner, placement):
        """Tune's part: keeps `placement.parallel` trials running, and tells the planner of each as it ends."""
        running = []
        while True:
            while len(running) < placement.parallel and not planner.finished() and (request := planner.ask()):
                self.requests.append(request)
                trial = self._result(request, placement)
                heapq.heappush(running, (self.now + trial.seconds, trial.number, trial))
            if not running:
                return
            end, _, trial = heapq.heappop(running)
            if end > self.killed_at:
                self._kill(trial, end)
            self.now = max(self.now, end)
            if self._draw.random() < self.failure_rate:
                trial = replace(trial, status="failed", error="simulated", metrics=None, divergence=None)
            elif trial.fidelity == "repaired" and not planner.should_continue(replace(trial, estimate=True)):
                trial = replace(trial, estimate=True)
            has_model = trial.metrics and not trial.estimate
            planner.tell(*self.history.add([trial], with_models=[trial.number] if has_model else []))

    def true_speedup(self, trial):
        return self.model.baseline.latency_ms / self.model.latency(trial.point)

    def _kill(self, trial, end):
        self.now, progress = self.killed_at, 1 - (end - self.killed_at) / trial.seconds
        if trial.fidelity == "long":
            so_far = replace(trial, status="stopped", metrics=None, examples=int(trial.examples * progress))
            self.history.offer_checkpoint(Checkpoint(so_far, Manifest(), b"weights", progress, end - self.killed_at))
        raise Killed

    def _useful(self, trial):
        """The examples that count: what is cut from a parent has had none of its training."""
        if trial.parent is None:
            return trial.examples
        parent = self.history.trials[trial.parent]
        kept = min(self.model.divergence(parent.point) / self.model.divergence(trial.point), 1)
        return trial.examples - parent.examples + kept**2 * self._useful(parent)

    def _result(self, request, placement=ONE_CORE):
        model, point, gauss = self.model, request.point, self._draw.gauss
        seconds, examples, throughput = model.size.trial_seconds, request.examples, None
        if request.fidelity != "repaired":
            speed = model.throughput(point) * model.threads_worth(placement.cores)
            starting = RAY_TRAIN_START_SECONDS if placement.train_workers else 0.0
            training = max(min(request.seconds, request.cutoff) - seconds - starting, 0.5)
            seconds, examples = 2 * seconds + starting + training, examples + int(training * speed)
            throughput = speed / placement.cores
        useful = self._useful(replace(request, examples=examples))
        divergence = model.divergence(point, useful) * math.exp(self.noise * gauss(0, 0.04))
        drop = model.drop(divergence)
        drop += self.noise * gauss(0, min(0.25, 0.3 * math.sqrt(drop)))
        latency = model.latency(point) * math.exp(self.noise * gauss(0, 0.02))
        macs = round(model.costs(point, "macs"))
        return replace(
            request.unfinished(self.clock.spent()),
            status="completed",
            metrics=replace(model.baseline, score=max(SCORE - drop, 10.0), latency_ms=latency, macs=macs),
            divergence=divergence,
            hardware=HARDWARE,
            baseline_latency_ms=model.baseline.latency_ms,
            seconds=seconds,
            examples=examples,
            throughput=throughput,
        )
