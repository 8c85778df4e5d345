from math import sqrt

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import InputError
from automc.tasks._task import Task


def _logits(outputs: list[Tensor]) -> Tensor:
    values = outputs[0].float()
    is_softmax = values.min() >= 0 and (values.sum(1) - 1).abs().max() < 0.02
    return values.clamp_min(1e-12).log() if is_softmax else values


class Classification(Task):
    """The model's first output holds a logit, or a probability, for each class."""

    metric = "accuracy"

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return F.cross_entropy(_logits(outputs), targets)

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """Hinton et al. (2015): the square of the temperature keeps the gradients' size."""
        ours, theirs = (F.log_softmax(_logits(each) / temperature, 1) for each in (outputs, original))
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True) * temperature**2

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        return 100 * int((outputs[0].argmax(1) == targets).sum()) / len(targets)

    def standard_error(self, score: float, examples: int) -> float:
        # Laplace's rule, so that a perfect score on a few examples does not look certain.
        share = (score / 100 * examples + 1) / (examples + 2)
        return 100 * sqrt(share * (1 - share) / examples)

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        """Chance is what the same predictions would score against shuffled labels, as in Cohen's kappa."""
        classes = outputs[0].shape[1]
        predicted, true = (torch.bincount(x, minlength=classes) / len(x) for x in (outputs[0].argmax(1), targets))
        chance = 100 * float(predicted @ true)
        margin = max(0.05 * (100 - chance), 2 * self.standard_error(chance, len(targets)))
        return self.score(outputs, targets) < min(chance + margin, (100 + chance) / 2)

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if not outputs or outputs[0].ndim != 2 or outputs[0].shape[1] < 2:
            found = f"has the shape {tuple(outputs[0].shape)}" if outputs else "holds no tensor"
            raise InputError(f"Classification needs a logit for each class, but the model's output {found}")
        width = outputs[0].shape[1]
        if classes > width:
            raise InputError(f"The data has {classes} classes, but the model has only {width} outputs")
        if targets.max() >= width:
            raise InputError(
                f"The data has the label {int(targets.max())}, but the model has only {width} outputs. "
                "List the labels in the order of the outputs, in data.classes"
            )
