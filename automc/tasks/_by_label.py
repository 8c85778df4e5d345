"""Metrics that are computed for each label, and then averaged. scikit-learn gives the same, but slowly.

A label that is always or never true says nothing about a model, and is left out.
"""

import torch
from torch import Tensor

_CELLS_AT_A_TIME = 2_000_000


def macro_f1(hits: Tensor, true: Tensor, predicted: Tensor, examples: int) -> float:
    """Macro F1, from each label's counts of true positives, of true examples, and of predicted ones."""
    varied = (true > 0) & (true < examples)
    return _mean(2 * hits[varied].double() / (true + predicted)[varied])


def macro_ranking(metric: str, truth: Tensor, confidences: Tensor) -> float:
    """The ROC `auc`, or else the average precision. Both tensors have a column for each label."""
    examples, scores = len(truth), [torch.zeros(0)]
    for labels in _varied(truth).split(max(_CELLS_AT_A_TIME // examples, 1)):
        ascending, order = confidences[:, labels].T.contiguous().sort()
        is_true = truth[:, labels].T.gather(1, order)
        # For each example: how many have a lower confidence, and how many true ones there are among the first k.
        lower = torch.searchsorted(ascending, ascending)
        true_among = torch.nn.functional.pad(is_true.cumsum(1), (1, 0)).double()
        positives = true_among[:, -1:]
        if metric == "auc":
            # The share of the false examples that lie below, with ties counting half.
            not_higher = torch.searchsorted(ascending, ascending, right=True)
            false_below = sum(count - true_among.gather(1, count) for count in (lower, not_higher)) / 2
            each = false_below / (examples - positives)
        else:
            each = (positives - true_among.gather(1, lower)) / (examples - lower)
        scores.append((each * is_true / positives).sum(1))
    return _mean(torch.cat(scores))


def ranks_by_chance(truth: Tensor, confidences: Tensor) -> bool:
    """Whether the AUC is within two standard errors of 50, by the variance of the Mann-Whitney statistic."""
    examples, positives = len(truth), truth[:, _varied(truth)].sum(0)
    variances = (examples + 1) / (12 * positives * (examples - positives))
    error = 100 * float(variances.sum().sqrt()) / max(len(variances), 1)
    return macro_ranking("auc", truth, confidences) < min(50 + max(2.5, 2 * error), 75)


def _varied(truth: Tensor) -> Tensor:
    return (truth.any(0) & ~truth.all(0)).nonzero().flatten()


def _mean(scores: Tensor) -> float:
    return 100 * float(scores.mean()) if len(scores) else 0.0
