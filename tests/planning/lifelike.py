"""Simulated searches with what real ones have: models that the surrogates cannot express, and a cluster's overheads.

The overheads and the CNN's speed are measured. The laws of divergence, training and threads are assumptions.
"""

import math
import random
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from automc.core import Block, Feature, Group, Layer, Metrics, PruningPlan, Range, Structure
from automc.engine.cluster._placement import Node, place_rounds, place_search
from automc.engine.planning import ProblemSize
from automc.search_spaces import REMOVED, CompressionChoice, CompressionSpace, WidthChoice
from automc.surrogates import CostModel
from tests.planning.simulator import ONE_CORE, SCORE, SIDES, MadeUpModel, Simulation

DRIVER_SECONDS, ACTOR_START_SECONDS = 0.015, 8.0
CORES_IN_A_NODE = 32
BATCH_SIZE, SERIAL_SECONDS = 64, 0.015
"""The part of a training step that more cores do not shorten."""
RATES = Range("train.lr", 3e-4, 3e-3, log=True)
TRAINING = {"train.lr": (9.5e-4, 0.12), "methods.temperature": (4.0, 0.04), "methods.feature_weight": (1.0, 0.02)}
"""Each default, and how much the logarithm of the divergence grows with the squared logarithm of its error."""


@dataclass(frozen=True)
class Family:
    """A kind of model."""

    size: ProblemSize
    blocks: int
    widths: tuple[int, ...]
    sensitivity: float
    """That of removing a typical block."""
    unfamiliarity: float
    """The deviation of the logarithm of the factor by which each default for training is wrong."""
    recovery: float
    """The exponent of the examples, for cuts."""
    resolution: bool = False


FAMILIES = {
    "cnn": Family(ProblemSize(30_000, 2_000, 8_000, True, 0.0006, 1.7), 9, (REMOVED, 8, 16, 24, 32), 0.2, 0.35, 0.33),
    "mlp": Family(ProblemSize(14_000, 2_000, 4_000, False, 1e-5, 0.5), 3, (2, 4, 6, 8, 12, 16, 24, 32), 1.8, 0.9, 0.4),
    "pretrained": Family(
        ProblemSize(1_500, 1_500, 500, True, 0.006, 6.0), 12, (REMOVED, 16, 24, 32), 0.12, 0.7, 0.15, resolution=True
    ),
}


class LifelikeModel(MadeUpModel):
    """Blocks of several widths, whose sensitivities are mismeasured, interact, and are trained away unequally."""

    def __init__(self, family, seed):
        draw, self.family, self.size, self.fragility = random.Random(seed), family, family.size, 1.0
        names = [f"block{at}" for at in range(family.blocks)]
        layers = {
            name: Layer(
                name, 3 if name == "stem" else 32, 32, 1, (3, 3), (1, 1), (8, draw.randint(6, 12)), 1, 1.0, None, ()
            )
            for name in ["stem", *names]
        }
        groups = {name: Group(name, 32, {}, {name: np.arange(32)[:, None]}, {}) for name in names}
        blocks = {name: Block(name, (name,), PruningPlan()) for name in names}
        choices = [WidthChoice(f"{name}.width", family.widths, name, name, name, {name: 1}) for name in names]
        self.milliseconds = {name: draw.uniform(0.7, 1.6) for name in layers}
        self.sensitivities = {}
        for choice in choices:
            whole, power = family.sensitivity * draw.lognormvariate(0, 0.6), draw.uniform(1.5, 2.8)
            self.sensitivities[choice.name] = {width: whole * (1 - width / 32) ** power for width in family.widths}
        self.interactions = {pair: draw.uniform(0, 0.5) for pair in pairwise(self.sensitivities)}
        self.stubbornness = {name: draw.lognormvariate(0, 0.15) for name in self.sensitivities}
        if family.resolution:
            areas = {side: (side / 224) ** 2 for side in SIDES}
            factors = {"latency_ms": areas, "macs": areas}
            choices.insert(0, CompressionChoice("resolution", SIDES, cost_factors=factors, reversible=True))
            self.sensitivities["resolution"] = {side: 0.5 * math.log(224 / side) ** 2 for side in SIDES}
        self.measured_sensitivities = {}
        for name, options in self.sensitivities.items():
            error = draw.lognormvariate(0, 0.3)
            self.measured_sensitivities[name] = {
                option: each * error * draw.lognormvariate(0, 0.15) for option, each in options.items()
            }
        self.best_training = {
            name: default * draw.lognormvariate(0, family.unfamiliarity) for name, (default, _) in TRAINING.items()
        }
        features = {"stem": Feature(1, ("stem.weight", 0))}
        self.space = CompressionSpace(Structure(layers, groups, blocks, frozenset(), features, {}, {}), tuple(choices))
        macs = sum(layer.macs(layer.inputs, 32) for layer in layers.values())
        self.baseline = Metrics(SCORE, self.latency({}), macs, 9 * 32 * 32 * len(layers), 10**6)
        self.costs = CostModel(self.space, self.baseline, self.table)

    def table(self, architecture):
        """A narrow layer saves less time than MACs."""
        return sum(self.milliseconds[name] * (0.4 + 0.6 * out / 32) for name, (_, out) in architecture.widths.items())

    def divergence(self, point, examples=0):
        own = {name: self.sensitivities[name][option] for name, option in self._own(point)}
        resized = own.pop("resolution", 0.0)
        if examples:
            own = {name: each * self.stubbornness[name] for name, each in own.items()}
        together = sum(share * math.sqrt(own[one] * own[other]) for (one, other), share in self.interactions.items())
        cuts = (sum(own.values()) + together) ** 1.1 + 1e-4
        if not examples:
            return cuts + resized
        useful = self.size.train_examples * (12 if self.size.augmented else 6)
        trained = 1 + useful * math.log1p(examples / useful) / 2000
        left = cuts * trained**-self.family.recovery + 0.45 * resized * trained**-0.12
        return left * self._mistuning(point, examples)

    def throughput(self, point):
        return (self.baseline.macs / self.costs(point, "macs")) ** 0.7 / (4.5 * self.size.seconds_per_example)

    def threads_worth(self, cores):
        """Amdahl's law."""
        serial = min(SERIAL_SECONDS / (4.5 * self.size.seconds_per_example * BATCH_SIZE), 0.9)
        return 1 / (serial + (1 - serial) / cores)

    def profile(self):
        return replace(super().profile(), hyperparameters=(RATES,))

    def _mistuning(self, point, examples):
        """A short fine-tune favours a lower rate than a long one does."""
        best = dict(self.best_training)
        best["train.lr"] *= (examples * self.size.seconds_per_example / 200) ** 0.1
        errors = (bend * math.log(point.get(name, usual) / best[name]) ** 2 for name, (usual, bend) in TRAINING.items())
        return math.exp(sum(errors))


class ClusterSimulation(Simulation):
    """A search that is placed as a real one is, and pays for its driver and its actors."""

    def placements(self):
        count = -(-self.cores // CORES_IN_A_NODE)
        nodes = [Node(self.cores // count, 0, 10**12)] * count
        return place_search(self.config, nodes), place_rounds(self.config, nodes, False, self.budget.useful_cores, 1)

    def run(self, planner, placement):
        self.now += ACTOR_START_SECONDS
        super().run(planner, placement)

    def test_drop(self):
        """What the winner loses on examples that did not choose it."""
        return self._true_drops.get(self.history.best.number, 0.0)

    def __post_init__(self):
        super().__post_init__()
        self._true_drops = {}

    def _result(self, request, placement=ONE_CORE):
        self.now += DRIVER_SECONDS
        # A worker that has no trial between two rounds is let go, so a rival waits for a new one.
        starting = ACTOR_START_SECONDS if request.rival else 0.0
        trial = super()._result(replace(request, cutoff=request.cutoff - starting), placement)
        trial = replace(trial, seconds=trial.seconds + starting)
        self._true_drops[trial.number] = self.model.drop(self.model.divergence(trial.point, self._useful(trial)))
        return trial
