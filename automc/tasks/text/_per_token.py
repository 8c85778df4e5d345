"""What tasks share whose outputs have an axis of tokens."""

from collections.abc import Collection
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from automc.data import with_length
from automc.tasks._task import Task

IGNORED = -8192.0
"""The logit of a token that does not count. A softmax gives it nothing, and every precision holds it exactly."""


class PerTokenTask(Task):
    """A task with logits for each token. Its training outputs and statistics mark those that do not count."""

    logit_outputs: ClassVar[int]

    def training_step(
        self, model: nn.Module, inputs: Any, targets: Any, features: Collection[str]
    ) -> tuple[list[Tensor], Tensor | None]:
        outputs, loss = super().training_step(model, inputs, targets, features)
        marked = [ignoring(logits, inputs["attention_mask"] == 0) for logits in outputs[: self.logit_outputs]]
        return marked + outputs[self.logit_outputs :], loss

    def are_alike(self, found: list[Tensor], wanted: list[Tensor]) -> bool:
        """The tolerance is a share of the largest value, which must not be the mark."""
        found, wanted = ([each.masked_fill(each == IGNORED, 0) for each in side] for side in (found, wanted))
        return super().are_alike(found, wanted)


def ignoring(logits: Tensor, ignored: Tensor) -> Tensor:
    """The logits at the length of the mask `ignored`, and marked where it is set."""
    logits = with_length(logits.float(), ignored.shape[1], IGNORED)
    return logits.masked_fill(ignored if logits.ndim == 2 else ignored.unsqueeze(2), IGNORED)


def kl_divergence(ours: Tensor, theirs: Tensor, temperature: float) -> Tensor:
    """The mean over rows of logits, scaled by the squared temperature as for a classifier."""
    ours, theirs = F.log_softmax(ours / temperature, 1), F.log_softmax(theirs / temperature, 1)
    return F.kl_div(ours, theirs, reduction="sum", log_target=True) * temperature**2 / max(len(ours), 1)
