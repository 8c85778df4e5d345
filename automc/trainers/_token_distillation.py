"""Distils a language model: every token's predicted distribution is drawn towards the teacher's."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from automc.core import LEAST_DIVERGENCE

# The scales are wrong in proportion to the root of the divergence. Five times this rate made SmolLM2 worse.
_RATE_AT_ONE_NAT = 1.4e-3
_LOGITS_AT_ONCE = 2**21
# Adam's first steps move every scale by the full rate, so the warm-up is counted in steps however short the run is.
_WARM_UP_STEPS, _BETAS = 20, (0.9, 0.99)


class TokenDistiller:
    """Takes Adam steps on the KL divergence. The rate warms up, and then falls linearly to 0."""

    def __init__(self, model: nn.Module, teacher_head: Tensor, lr: float | None) -> None:
        """`model` maps tokens to its head's input and its head's weight. Without `lr`, the first batch sets it."""
        self._model, self._teacher_head, self._lr = model, teacher_head, lr
        self._steps = 0
        # A scale's gradient is tiny beside a weight's, so the usual epsilon would swamp it.
        self._optimizer = torch.optim.Adam(model.parameters(), betas=_BETAS, eps=1e-12, fused=True)

    def backward(self, tokens: Tensor, teacher_states: Tensor) -> float:
        """Adds a batch's gradients, and returns its mean divergence. The teacher's head reads `teacher_states`."""
        hidden, head = self._model(tokens)
        logits = F.linear(hidden.flatten(0, 1).to(head.dtype), head)
        gradient = F.linear(teacher_states.flatten(0, 1).to(head), self._teacher_head)
        divergence, rows = 0.0, max(_LOGITS_AT_ONCE // len(head), 1)
        # Autograd would keep several float32 copies of all the logits. Their gradient replaces the teacher's instead.
        for own, teachers in zip(logits.detach().split(rows), gradient.split(rows), strict=True):
            found, wanted = own.float().log_softmax(-1), teachers.float().log_softmax(-1)
            probabilities = wanted.exp()
            divergence += float(torch.vdot(probabilities.flatten(), wanted.sub_(found).flatten()))
            teachers.copy_(found.exp_().sub_(probabilities).div_(len(logits)))
        logits.backward(gradient)
        self._lr = self._lr or _RATE_AT_ONE_NAT * max(min(divergence / len(logits), 1.0), LEAST_DIVERGENCE) ** 0.5
        return divergence / len(logits)

    def step(self, progress: float) -> None:
        """Takes an optimizer step. `progress` runs from 0 to 1 over the fine-tune."""
        assert self._lr
        self._steps += 1
        self._optimizer.param_groups[0]["lr"] = self._lr * min(self._steps / _WARM_UP_STEPS, 1 - progress)
        self._optimizer.step()
        self._optimizer.zero_grad()
