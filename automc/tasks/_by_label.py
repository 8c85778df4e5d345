"""Metrics that are computed for each label in turn, and then averaged."""

from statistics import fmean

from torch import Tensor

_FUNCTIONS = {"map": "average_precision_score", "auc": "roc_auc_score", "f1": "f1_score"}


def mean_over_labels(metric: str, truth: Tensor, predicted: Tensor) -> float:
    """Both have a column for each label. `predicted` holds decisions for `f1`, and otherwise confidences.

    A label that is always or never true says nothing about a model, and is left out.
    """
    # Every trial imports this module, and scikit-learn takes a second to load.
    from sklearn import metrics

    function = getattr(metrics, _FUNCTIONS[metric])
    varied = (truth.any(0) & ~truth.all(0)).nonzero().flatten().tolist()
    return 100 * fmean([function(truth[:, at].numpy(), predicted[:, at].numpy()) for at in varied] or [0.0])
