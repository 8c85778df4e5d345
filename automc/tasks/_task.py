"""The interface of a task, and the arithmetic that several tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from math import sqrt
from statistics import stdev
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from automc.config import Config
from automc.core import InputError
from automc.data import Split, TargetFormat, has_targets, take
from automc.models import forward

Predict = Callable[[Any], list[Tensor]]

_FOLDS = 8
_RESHAPING = (
    *("View", "UnsafeView", "Squeeze", "Unsqueeze", "Reshape", "Clone", "Select", "Slice", "Cat", "Stack", "ToCopy"),
    "Upsample",
)


class Task(ABC):
    """What a model is for: its targets, its loss, its metric, and how it is compared with the original.

    `outputs` are a model's tensors, in the order of its exported file's. `statistics` are what `reduce` keeps of them,
    which by default is everything. The engine calls `configure`, loads the data, and then calls `setup`, `check` and
    `adapt`, all before the task is copied to the workers.
    """

    target_format: TargetFormat
    """How the targets are read, encoded, held out, ordered and augmented."""
    output_names: tuple[str, ...] = ()
    """The names of the file's first outputs. Otherwise the model's adapter names them."""
    higher_is_better = True
    out_of_100 = True
    has_loss = True
    """Whether `loss` can be had from the outputs and the targets."""
    has_static_loss = True
    """Whether the loss keeps no state in Python, such as a count of steps, which a CUDA graph would freeze."""
    can_estimate = True
    """Whether a few examples, taken at random, give an idea of the score."""
    predicts_one_class = False
    """Whether each example's pseudo-label is a class, so that new mistakes can be listed by class."""
    judges_whole_images = False
    """Whether one answer is given for an image as a whole, so that its borders may not be needed."""
    predicts_boxes = False
    """Whether the outputs hold positions, which depend on the image's size."""
    own_training: Callable[[nn.Module, Any], object] | None = None
    """A user's function of a model and a loader, in place of the loop."""
    latency_note = ""
    """What the latency includes or leaves out, for the report."""

    def __init__(self, metric: str) -> None:
        self.metric = metric

    @property
    def learns_from_labels(self) -> bool:
        return self.has_loss

    def text_format(self, config: Config, model: nn.Module) -> TargetFormat:
        """The format that says which columns hold the text, before the task is configured."""
        return getattr(self, "target_format", TargetFormat())

    def configure(self, config: Config, model: nn.Module) -> None:  # noqa: B027 (most tasks need nothing)
        """Takes what the task needs from the config and the model, before any data is read."""

    def setup(self, model: nn.Module, inputs: Any) -> None:  # noqa: B027 (most tasks need nothing)
        """Takes what the task needs from the model and a batch of inputs."""

    @abstractmethod
    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        """Raises InputError unless a model with such outputs can learn a split's targets. `classes` have names."""

    def check_labels(self, statistics: list[Tensor], targets: Tensor, /) -> None:  # noqa: B027 (most cannot tell)
        """Raises InputError if a trained model's statistics show that the labels were misread."""

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:  # noqa: B027 (most tasks need nothing)
        """Takes what the task needs from all the validation targets, and from outputs with their autograd graph."""

    @abstractmethod
    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        """The targets for which these outputs would be right."""

    def label(self, predict: Predict, split: Split) -> tuple[Tensor, list[Tensor]]:
        """A model's pseudo-labels for a whole split, and its statistics against them, from one pass."""
        outputs = split.answered_by(predict)
        targets = self.pseudo_labels(outputs)
        return targets, self.reduce(outputs, targets)

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        """A batch's mean loss."""
        raise NotImplementedError

    def training_step(
        self, model: nn.Module, inputs: Any, targets: Any, features: Collection[str]
    ) -> tuple[list[Tensor], Tensor | None]:
        """A forward pass: the outputs followed by the feature maps, and the loss against the targets, if any."""
        outputs = forward(model, inputs, features)
        if not (self.has_loss and has_targets(targets)):
            return outputs, None
        with torch.autocast(outputs[0].device.type, enabled=False):
            return outputs, self.loss(outputs[: len(outputs) - len(features)], targets)

    @abstractmethod
    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """How far outputs, or statistics, are from the original's: the distillation loss, and the search's proxy."""

    def reduce(self, outputs: list[Tensor], targets: Any) -> list[Tensor]:
        """A batch's statistics: what `score` and `divergence` need of its outputs, with a row for each example."""
        return outputs

    def statistics(self, predict: Predict, split: Split, rows: Tensor | None = None) -> list[Tensor]:
        """A model's statistics on some rows of a split, or on all."""
        return split.collect(lambda inputs, targets: self.reduce(predict(inputs), targets), rows)

    @abstractmethod
    def score(self, statistics: list[Tensor], targets: Tensor, /) -> float:
        """The metric, over all the examples given."""

    def other_scores(self, statistics: list[Tensor], original: list[Tensor], targets: Tensor, /) -> dict[str, float]:
        """Metrics that are reported beside the score, by name. `original` are the original's statistics."""
        return {}

    def evaluate(self, predict: Predict, split: Split) -> tuple[float, list[Tensor]]:
        """A model's score on a whole split, and its statistics."""
        statistics = self.statistics(predict, split)
        return self.score(statistics, split.targets), statistics

    def are_alike(self, found: list[Tensor], wanted: list[Tensor]) -> bool:
        """Whether a float file's outputs are those of its model."""
        return len(found) == len(wanted) and all(
            ours.shape == theirs.shape and (ours.float() - theirs.float()).abs().max() <= 0.01 * theirs.abs().max()
            for ours, theirs in zip(found, wanted, strict=True)
        )

    @abstractmethod
    def near_chance(self, statistics: list[Tensor], targets: Tensor, /) -> bool:
        """Whether the model does little better than one that was never trained."""

    def standard_error(self, statistics: list[Tensor], targets: Tensor, /) -> float:
        """The score's standard error. By default that of a proportion, which is rough for other scores."""
        return error_of_a_proportion(self.score(statistics, targets), len(targets))

    def _jackknife_error(self, statistics: list[Tensor], targets: Any, groups: Tensor) -> float:
        """The jackknife standard error, for a score that is no mean over examples. A group is left out whole."""
        folds = groups.unique(return_inverse=True)[1] % _FOLDS
        if (count := int(folds.max()) + 1) < 2:
            return 0.0
        rests = ((folds != fold).nonzero().flatten() for fold in range(count))
        scores = [self.score(take(statistics, rows), take(targets, rows)) for rows in rests]
        return stdev(scores) * (count - 1) / sqrt(count)


def error_of_a_proportion(score: float, examples: int) -> float:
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


def call_on_any_device(function: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
    """Calls a user's function of tensors on a `device`. If it fails on a GPU, it gets copies on the CPU.

    It may hold tensors of its own, such as class weights or a grid of anchors, which stay on the CPU.
    """
    try:
        found = function(*arguments)
    except Exception:
        if device.type == "cpu":
            raise
        found = function(*tree_map_only(Tensor, Tensor.cpu, arguments))
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), found)


def as_logits(values: Tensor) -> Tensor:
    """Logits along the second axis, from a model that gives either those or their softmax."""
    is_softmax = (values.min() >= 0) & ((values.sum(1) - 1).abs().max() < 0.02)
    # On a GPU, a branch would wait for it.
    if values.is_cpu and not is_softmax:
        return values
    return torch.where(is_softmax, values.clamp_min(1e-12).log(), values)


def ends_in_sigmoid(output: Tensor) -> bool:
    """Whether an output comes from a sigmoid, by the autograd graph.

    Values would not tell: an untrained model's logits may all lie between 0 and 1.
    """
    step = output.grad_fn
    while step and step.name().startswith(_RESHAPING):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("Sigmoid")


def as_columns(outputs: list[Tensor]) -> Tensor:
    """The first output, with a row for each example even where the model gives it no second axis."""
    return outputs[0].float().reshape(len(outputs[0]), -1)


def require_an_output_for_each(outputs: list[Tensor], targets: Tensor) -> None:
    if outputs[0].ndim > 2 or as_columns(outputs).shape[1] != targets.shape[1]:
        raise InputError(
            f"The data has {targets.shape[1]} label(s) for each example, "
            f"but the model's output for {len(outputs[0])} examples has the shape {tuple(outputs[0].shape)}"
        )
