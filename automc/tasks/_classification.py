import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import InputError
from automc.data import ClassTargets
from automc.tasks._by_label import macro_f1, macro_ranking, ranks_by_chance
from automc.tasks._task import Task, error_of_a_proportion


def _logits(outputs: list[Tensor]) -> Tensor:
    values = outputs[0].float()
    is_softmax = values.min() >= 0 and (values.sum(1) - 1).abs().max() < 0.02
    return values.clamp_min(1e-12).log() if is_softmax else values


def _accuracy(outputs: list[Tensor], targets: Tensor) -> float:
    return 100 * int((outputs[0].argmax(1) == targets).sum()) / len(targets)


class Classification(Task):
    """Single-label classification. The model's first output holds a logit, or a probability, for each class."""

    target_format = ClassTargets()

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        return outputs[0].argmax(-1)

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return F.cross_entropy(_logits(outputs), targets)

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """KL divergence, scaled by the squared temperature to keep the gradients' size (Hinton et al., 2015)."""
        ours, theirs = (F.log_softmax(_logits(each) / temperature, 1) for each in (outputs, original))
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True) * temperature**2

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        classes = outputs[0].shape[1]
        if self.metric == "auc":
            return macro_ranking("auc", targets[:, None] == torch.arange(classes), _logits(outputs).log_softmax(1))
        if self.metric == "f1":
            predicted = self.pseudo_labels(outputs)
            counted = (targets[predicted == targets], targets, predicted)
            hits, true, named = (torch.bincount(each, minlength=classes) for each in counted)
            return macro_f1(hits, true, named, len(targets))
        return _accuracy(outputs, targets)

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        """Chance is what the same predictions would score against shuffled labels, as in Cohen's kappa."""
        classes = outputs[0].shape[1]
        if self.metric == "auc":
            # A model may rank a rare class well, and never name it.
            return ranks_by_chance(targets[:, None] == torch.arange(classes), _logits(outputs).log_softmax(1))
        predicted, true = (torch.bincount(x, minlength=classes) / len(x) for x in (outputs[0].argmax(1), targets))
        chance = 100 * float(predicted @ true)
        margin = max(0.05 * (100 - chance), 2 * error_of_a_proportion(chance, len(targets)))
        return _accuracy(outputs, targets) < min(chance + margin, (100 + chance) / 2)

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if outputs[0].ndim != 2 or outputs[0].shape[1] < 2:
            raise InputError(
                f"Classification needs a logit for each class, but the model's output has the shape "
                f"{tuple(outputs[0].shape)}. For one logit that means yes or no, set `task: multilabel`"
            )
        width = outputs[0].shape[1]
        if classes > width:
            raise InputError(f"The data has {classes} classes, but the model has only {width} outputs")
        if targets.max() >= width:
            raise InputError(
                f"The data has the label {int(targets.max())}, but the model has only {width} outputs. "
                "List the labels in the order of the outputs, in data.classes"
            )
