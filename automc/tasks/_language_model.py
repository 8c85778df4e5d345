"""Predicting the next token, scored by perplexity or by KL divergence from the original."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import exp

import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import AutomcError

_LOGITS_AT_ONCE = 2**22
_LARGEST_LOG = 80.0


def scored_positions(length: int) -> slice:
    """The positions of a window that are scored.

    As in llama-perplexity, a window's first half is only context. Its last token predicts none of it.
    """
    return slice(length // 2, length - 1)


@dataclass(frozen=True)
class ScoredText:
    """Windows of tokens, and what the original's head reads at each, which is far smaller than its logits."""

    windows: Tensor
    states: Tensor
    """At the scored positions only."""


@dataclass(frozen=True)
class TokenScores:
    """A model's scores on some text, by the metrics' names."""

    values: dict[str, float]
    standard_errors: dict[str, float]
    """Over the windows. Empty if there is only one."""


class LanguageModelling:
    """Scores one stretch of logits at a time, so that memory does not grow with the text."""

    higher_is_better = out_of_100 = False

    def __init__(self, metric: str) -> None:
        self.metric = metric

    @torch.no_grad()
    def evaluate(
        self, predict: Callable[[Tensor, int], Iterable[Tensor]], text: ScoredText, head: Tensor
    ) -> TokenScores:
        """The perplexity, and the KL divergence from the original.

        `predict` gives the logits of some tokens from a position on, in parts. `head` is the original's weight.
        """
        means, rows = torch.zeros(len(text.windows), 2, dtype=torch.float64), max(_LOGITS_AT_ONCE // len(head), 1)
        for mean, window, states in zip(means, text.windows, text.states, strict=True):
            start, scored = 0, scored_positions(len(window))
            following = window[scored.start + 1 :, None]
            for logits in (
                part for parts in predict(window[: scored.stop], scored.start) for part in parts.split(rows)
            ):
                end, found = start + len(logits), logits.log_softmax(-1)
                mean[0] -= found.gather(1, following[start:end]).sum() / len(states)
                wanted = F.linear(states[start:end].to(head.dtype), head).float().log_softmax(-1)
                mean[1] += found.neg_().add_(wanted).mul_(wanted.exp_()).sum() / len(states)
                start = end
        if not means.isfinite().all():
            raise AutomcError("The file's logits hold NaN or infinity")
        cross_entropy, kl = means.mean(0).tolist()
        values = {"perplexity": exp(min(cross_entropy, _LARGEST_LOG)), "kl": max(kl, 0.0)}
        if len(means) == 1:
            return TokenScores(values, {})
        of_cross_entropy, of_kl = (means.std(0) / len(means) ** 0.5).tolist()
        return TokenScores(values, {"perplexity": values["perplexity"] * of_cross_entropy, "kl": of_kl})
