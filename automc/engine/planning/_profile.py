"""What the planners know of a model and its data."""

from dataclasses import dataclass, field
from math import inf

from automc.core import Choice, Range
from automc.search_spaces import CompressionSpace
from automc.surrogates import CostModel, DivergenceModel, priors


@dataclass(frozen=True)
class ProblemSize:
    """How much data there is, and how long the model takes over it."""

    train_examples: int
    validation_examples: int
    test_examples: int
    augmented: bool
    seconds_per_example: float
    """To score the baseline, on one core."""
    trial_seconds: float
    """An estimate for a trial without training, until one has run."""
    most_examples: float = inf
    """What `train.stop.steps` lets one fine-tune see."""
    closing_seconds: float = 0.0
    """For final measurements beyond the usual timing and the test set."""

    @property
    def useful_examples(self) -> int:
        """Those after which an example teaches half as much as a new one."""
        return self.train_examples * (priors.USEFUL_PASSES_AUGMENTED if self.augmented else priors.USEFUL_PASSES)


@dataclass(frozen=True)
class ModelProfile:
    """The search space, with each choice's cost and sensitivity as they were measured before any trial."""

    space: CompressionSpace
    costs: CostModel
    divergence: DivergenceModel
    hyperparameters: tuple[Choice | Range, ...] = ()
    useless: set[tuple[str, int]] = field(default_factory=set)
    """Options that are not worth a trial. They stay in the space, which must be the same on resume."""
    optional_hyperparameters: tuple[Choice | Range, ...] = ()
    """Those that are worth tuning for this model where fine-tunes are cheap."""
