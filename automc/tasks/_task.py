from abc import ABC, abstractmethod
from math import sqrt

from torch import Tensor

from automc.core import InputError
from automc.tasks._by_label import mean_over_labels

AGREEMENT = "agreement"
"""The metric for data without labels, whose targets are the original's own answers."""


class Task(ABC):
    """What a model is for. `outputs` are its tensors, in the order of its exported file's."""

    metrics: tuple[str, ...]
    """The first is the default."""

    def __init__(self, metric: str | None = None) -> None:
        self.metric = metric or self.metrics[0]
        if self.metric not in (*self.metrics, AGREEMENT):
            raise InputError(f"metric: {type(self).__name__.lower()} takes {', '.join(self.metrics)}, not {metric}")

    @abstractmethod
    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        """Raises InputError unless a model with such outputs can learn these targets."""

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:  # noqa: B027 (most tasks need nothing)
        """Notes, once, what a single batch could not tell. `outputs` carry their gradients' history."""

    @abstractmethod
    def answers(self, outputs: list[Tensor]) -> Tensor:
        """The targets for which these outputs would be right."""

    @abstractmethod
    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor: ...

    @abstractmethod
    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """How far outputs are from the original's. It is both the distillation loss and a steady guide."""

    @abstractmethod
    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        """Out of 100; higher is better."""

    @abstractmethod
    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool: ...

    def standard_error(self, score: float, examples: int) -> float:
        """That of a share, which is rough for other scores."""
        # Laplace's rule, so that a perfect score on a few examples does not look certain.
        share = (score / 100 * examples + 1) / (examples + 2)
        return 100 * sqrt(share * (1 - share) / examples)

    def _ranks_by_chance(self, truth: Tensor, confidences: Tensor) -> bool:
        margin = max(2.5, 2 * self.standard_error(50, truth.numel()))
        return mean_over_labels("auc", truth, confidences) < min(50 + margin, 75)


def as_columns(outputs: list[Tensor]) -> Tensor:
    """The first output, with a row for each example even where the model gives it no second axis."""
    return outputs[0].float().reshape(len(outputs[0]), -1)


def require_an_output_for_each(outputs: list[Tensor], targets: Tensor) -> None:
    if outputs[0].ndim > 2 or as_columns(outputs).shape[1] != targets.shape[1]:
        raise InputError(
            f"The data has {targets.shape[1]} label(s) for each example, "
            f"but the model's output for {len(outputs[0])} examples has the shape {tuple(outputs[0].shape)}"
        )
