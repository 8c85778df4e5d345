import torch.nn.functional as F
from torch import Tensor

from automc.core import AGREEMENT, InputError
from automc.data import ValueTargets
from automc.tasks._by_label import macro_f1, macro_ranking, ranks_by_chance
from automc.tasks._task import Task, as_columns, ends_in_sigmoid, require_an_output_for_each


class Multilabel(Task):
    """Multi-label classification. The first output holds each label's logit, or its probability after a sigmoid."""

    target_format = ValueTargets(binary=True)
    _ends_in_sigmoid = False

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        require_an_output_for_each(outputs, targets)
        if self.metric != AGREEMENT and (targets == targets[0]).all():
            raise InputError(f"All {len(targets)} examples of a split have the same labels")

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:
        self._ends_in_sigmoid = ends_in_sigmoid(outputs[0])

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        return (self._logits(outputs) > 0).float()

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self._logits(outputs), targets, reduction="sum") / len(targets)

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        ours, theirs = (self._logits(each) / temperature for each in (outputs, original))
        yes, no = (
            F.kl_div(F.logsigmoid(sign * ours), F.logsigmoid(sign * theirs), reduction="batchmean", log_target=True)
            for sign in (1, -1)
        )
        return (yes + no) * temperature**2

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        if self.metric == AGREEMENT:
            # Most labels are absent, so a model that gave none would agree on most of them.
            predicted = self.pseudo_labels(outputs)
            return 100 * (1 - int((predicted != targets).sum()) / max(int((predicted + targets).sum()), 1))
        if self.metric == "f1":
            predicted = self.pseudo_labels(outputs)
            return macro_f1((predicted * targets).sum(0), targets.sum(0), predicted.sum(0), len(targets))
        return macro_ranking(self.metric, targets > 0, as_columns(outputs))

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        return ranks_by_chance(targets > 0, as_columns(outputs))

    def _logits(self, outputs: list[Tensor]) -> Tensor:
        return as_columns(outputs).logit(1e-7) if self._ends_in_sigmoid else as_columns(outputs)
