from math import sqrt

import torch
from torch import Tensor

from automc.data import ValueTargets
from automc.tasks._task import Task, as_columns, require_an_output_for_each

# This serves the prior of the score surrogate, which expects a unit of divergence to cost about 14 points, as it does
# a classifier. A relative squared error of 1 costs 100 points of R², which is about 7 times as many.
_DIVERGENCE_SCALE = 7.0
_NEAR_CHANCE = 2.0


class Regression(Task):
    """Regression. The first output holds the values, whose errors count as shares of each target's variance."""

    target_format = ValueTargets()
    _variances = torch.ones(())

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        require_an_output_for_each(outputs, targets)

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:
        self._variances = _variances(targets)

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        return as_columns(outputs)

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        return ((as_columns(outputs) - targets).square() / self._variances.to(targets.device)).mean()

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        return _DIVERGENCE_SCALE * self.loss(outputs, as_columns(original))

    def score(self, outputs: list[Tensor], targets: Tensor) -> float:
        return 100 * (1 - float(((as_columns(outputs) - targets).double().square() / _variances(targets)).mean()))

    def near_chance(self, outputs: list[Tensor], targets: Tensor) -> bool:
        return self.score(outputs, targets) < _NEAR_CHANCE

    def standard_error(self, outputs: list[Tensor], targets: Tensor) -> float:
        """The large-sample standard error of R² (Olkin and Finn, 1995)."""
        share = min(max(self.score(outputs, targets) / 100, 0.01), 0.99)
        return 100 * 2 * sqrt(share / len(targets)) * (1 - share)


def _variances(targets: Tensor) -> Tensor:
    """A target that never varies is measured in its own units."""
    variances = targets.var(0, correction=0)
    return variances.where(variances > 0, 1.0)
