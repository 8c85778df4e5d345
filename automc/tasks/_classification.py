import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.config import Config
from automc.core import InputError
from automc.data import ClassTargets
from automc.models import adapter_of
from automc.tasks._by_label import macro_f1, macro_ranking, ranks_by_chance
from automc.tasks._task import Task, as_logits, error_of_a_proportion

_FEWEST_TO_JUDGE_A_CLASS, _MAJORITY_SHARE = 4, 0.7


def _logits(outputs: list[Tensor]) -> Tensor:
    return as_logits(outputs[0].float())


def _accuracy(outputs: list[Tensor], targets: Tensor) -> float:
    return 100 * int((outputs[0].argmax(1) == targets).sum()) / len(targets)


class Classification(Task):
    """Single-label classification. The model's first output holds a logit, or a probability, for each class."""

    target_format = ClassTargets()
    predicts_one_class = judges_whole_images = True
    _must_name_every_output = False

    def configure(self, config: Config, model: nn.Module) -> None:
        self.target_format = ClassTargets(adapter_of(model).class_names or ())
        # A model that is trained here learns whatever order the classes are given.
        trained_here = config.pretrain or (config.space is None and not (config.model and config.model.weights))
        self._must_name_every_output = not (config.data.classes or trained_here)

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

    def check_labels(self, outputs: list[Tensor], targets: Tensor) -> None:
        """Refuses classes that are shifted or swapped: one is taken for a second, and that second for a third."""
        predicted, classes = self.pseudo_labels(outputs), outputs[0].shape[1]
        pairs, counts = torch.stack([targets, predicted]).unique(dim=1, return_counts=True)
        true, named = (torch.bincount(each, minlength=classes) for each in (targets, predicted))
        one_to_one = counts >= _MAJORITY_SHARE * torch.maximum(true[pairs[0]], named[pairs[1]])
        mistaken = one_to_one & (pairs[0] != pairs[1]) & (counts >= _FEWEST_TO_JUDGE_A_CLASS)
        taken_for = dict(pairs[:, mistaken].T.tolist())
        if not taken_for.keys().isdisjoint(taken_for.values()):
            moves = ", ".join(f"{label} as {output}" for label, output in list(taken_for.items())[:5])
            raise InputError(
                f"The data's classes are not in the order of the model's outputs: it consistently predicts class "
                f"{moves}. List the labels in the order of the outputs, in data.classes"
            )

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if outputs[0].ndim != 2 or outputs[0].shape[1] < 2:
            raise InputError(
                f"Classification needs a logit for each class, but the model's output has the shape "
                f"{tuple(outputs[0].shape)}. For one logit that means yes or no, set `task: multilabel`"
            )
        width = outputs[0].shape[1]
        if classes > width:
            raise InputError(f"The data has {classes} classes, but the model has only {width} outputs")
        if 0 < classes < width and self._must_name_every_output:
            raise InputError(
                f"The data names {classes} classes, but the model has {width} outputs, so which output each belongs "
                "to is unknown. List all the model's classes, in the order of its outputs, in data.classes"
            )
        if targets.max() >= width:
            raise InputError(
                f"The data has the label {int(targets.max())}, but the model has only {width} outputs. "
                "List the labels in the order of the outputs, in data.classes"
            )
