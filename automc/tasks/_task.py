from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from math import sqrt
from statistics import stdev
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import InputError
from automc.data import Split, has_targets, take
from automc.models import forward
from automc.tasks._by_label import mean_over_labels

Predict = Callable[[Any], list[Tensor]]

_FOLDS = 8

AGREEMENT = "agreement"
"""The metric for data without labels, whose targets are the original's own answers."""


class Task(ABC):
    """What a model is for. `outputs` are its tensors, in the order of its exported file's."""

    metrics: tuple[str, ...]
    """The first is the default."""
    higher_is_better = True
    out_of_100 = True
    has_loss = True
    """Whether `loss` can be had from the outputs and the targets."""
    can_estimate = True
    """Whether a few examples, taken at random, give an idea of the score."""
    own_training: Callable[[nn.Module, Any], object] | None = None
    """A user's function of a model and a loader, in place of the loop."""
    latency_note = ""

    def __init__(self, metric: str | None = None) -> None:
        self.metric = metric or self.metrics[0]
        if self.metric not in (*self.metrics, AGREEMENT):
            raise InputError(f"metric: {type(self).__name__.lower()} takes {', '.join(self.metrics)}, not {metric}")

    @property
    def learns_from_labels(self) -> bool:
        return self.has_loss

    def setup(self, model: nn.Module, inputs: Any) -> None:  # noqa: B027 (most tasks need nothing)
        """Sees the model and a batch, before anything else is asked of the task."""

    @abstractmethod
    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        """Raises InputError unless a model with such outputs can learn these targets."""

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:  # noqa: B027 (most tasks need nothing)
        """Notes, once, what a single batch could not tell. `outputs` carry their gradients' history."""

    @abstractmethod
    def answers(self, outputs: list[Tensor]) -> Tensor:
        """The targets for which these outputs would be right."""

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        raise NotImplementedError

    def training_step(
        self, model: nn.Module, inputs: Any, targets: Any, features: Collection[str]
    ) -> tuple[list[Tensor], Tensor | None]:
        """A training pass: the outputs followed by the feature maps, and the loss against the targets, if any."""
        answers = forward(model, inputs, features)
        if not (self.has_loss and has_targets(targets)):
            return answers, None
        with torch.autocast(answers[0].device.type, enabled=False):
            return answers, self.loss(answers[: len(answers) - len(features)], targets)

    @abstractmethod
    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """How far outputs are from the original's. It is both the distillation loss and a steady guide."""

    @abstractmethod
    def score(self, outputs: list[Tensor], targets: Tensor) -> float: ...

    def evaluate(self, predict: Predict, split: Split) -> tuple[float, list[Tensor]]:
        """A model's score on a whole split, and its outputs."""
        outputs = split.answered_by(predict)
        return self.score(outputs, split.targets), outputs

    def are_alike(self, found: list[Tensor], wanted: list[Tensor]) -> bool:
        """Whether a float file computes what its model does."""
        return len(found) == len(wanted) and all(
            ours.shape == theirs.shape and (ours.float() - theirs.float()).abs().max() <= 0.01 * theirs.abs().max()
            for ours, theirs in zip(found, wanted, strict=True)
        )

    @abstractmethod
    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool: ...

    def standard_error(self, outputs: list[Tensor], targets: Tensor) -> float:
        """That of a share, which is rough for other scores."""
        return error_of_a_share(self.score(outputs, targets), len(targets))

    def _error_between_folds(self, outputs: list[Tensor], targets: Any, groups: Tensor) -> float:
        """The jackknife's, for a score that is no mean over examples. Each group's examples are left out together."""
        folds = groups.unique(return_inverse=True)[1] % _FOLDS
        if (count := int(folds.max()) + 1) < 2:
            return 0.0
        rests = ((folds != fold).nonzero().flatten() for fold in range(count))
        return stdev(self.score(take(outputs, rows), take(targets, rows)) for rows in rests) * (count - 1) / sqrt(count)

    def _ranks_by_chance(self, truth: Tensor, confidences: Tensor) -> bool:
        margin = max(2.5, 2 * error_of_a_share(50, truth.numel()))
        return mean_over_labels("auc", truth, confidences) < min(50 + margin, 75)


def error_of_a_share(score: float, examples: int) -> float:
    # Laplace's rule, so that a perfect score on a few examples does not look certain.
    share = (score / 100 * examples + 1) / (examples + 2)
    return 100 * sqrt(share * (1 - share) / examples)


def relative_error(outputs: list[Tensor], original: list[Tensor]) -> Tensor:
    """The squared error of each float output as a share of the original's variance, averaged over the outputs."""
    errors = [
        (ours.float() - theirs.float()).square().mean() / theirs.float().var(correction=0).clamp_min(1e-12)
        for ours, theirs in zip(outputs, original, strict=True)
        if theirs.is_floating_point()
    ]
    return torch.stack(errors).mean()


def as_columns(outputs: list[Tensor]) -> Tensor:
    """The first output, with a row for each example even where the model gives it no second axis."""
    return outputs[0].float().reshape(len(outputs[0]), -1)


def require_an_output_for_each(outputs: list[Tensor], targets: Tensor) -> None:
    if outputs[0].ndim > 2 or as_columns(outputs).shape[1] != targets.shape[1]:
        raise InputError(
            f"The data has {targets.shape[1]} label(s) for each example, "
            f"but the model's output for {len(outputs[0])} examples has the shape {tuple(outputs[0].shape)}"
        )
