"""Ranks channels by the LASSO path."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from automc.core import Group, Structure
from automc.policies.importance._ranking import Loss, Ranking
from automc.policies.importance._readers import Reader, order_of_vanishing, rank_by_readers, with_refitted_losses

_PENALTIES = np.geomspace(1, 1e-4, 200)
"""As shares of the least penalty that removes every channel."""


def by_lasso(
    model: nn.Module, structure: Structure, inputs: Any, loss: Loss, out_of_time: Callable[[], bool] = lambda: False
) -> dict[str, Ranking]:
    """Ranks channels by the order in which they leave the LASSO path.

    He, Zhang and Sun (Channel Pruning for Accelerating Very Deep Neural Networks, 2017).

    Each channel's weights in the next layer are scaled to length 1, and a LASSO regresses that layer's output on what
    each channel then contributes. They raise the penalty until one width is reached; here the whole path gives the
    order. The weights stay fixed along it, as in their faster variant. Unlike theirs, every group is ranked on the
    unpruned model, and all the layers that read a group share its coefficients.
    """
    return rank_by_readers(model, structure, inputs, Reader, _rank, out_of_time)


def _rank(group: Group, readers: list[Reader]) -> Ranking:
    gram = torch.zeros(group.width, group.width, dtype=torch.float64)
    squares = torch.zeros(group.width, dtype=torch.float64)
    for reader in readers:
        columns = reader.columns(group).flatten()
        weights = reader.matrix[columns]
        products = reader.covariance[columns[:, None], columns] * (weights @ weights.T)
        gram += products.view(group.width, -1, group.width, len(columns) // group.width).sum((1, 3))
        squares += weights.square().reshape(group.width, -1).sum(1)
    lengths = squares.sqrt().clamp_min(1e-20)
    # A channel that no penalty on the path spares is placed by the size of its contribution.
    path = torch.cat([gram.diagonal()[None], _path(gram / lengths / lengths[:, None], lengths).abs()])
    return with_refitted_losses(order_of_vanishing(path), group, readers)


def _path(gram: Tensor, unpenalised: Tensor) -> Tensor:
    """A row of coefficients for each penalty, from the lightest to the heaviest."""
    # Every trial imports this module, and scikit-learn takes a second to load.
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lasso_path

    heaviest = float((gram @ unpenalised).abs().max()) / len(gram)
    if not heaviest:
        return torch.zeros(1, len(gram))
    # Any design with this Gram matrix has the same path, and a square one is the smallest.
    values, vectors = torch.linalg.eigh(gram)
    design = (vectors * values.clamp_min(0).sqrt()).T.numpy()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # Only the order matters.
        _, coefficients, _ = lasso_path(
            design, design @ unpenalised.numpy(), alphas=heaviest * _PENALTIES, precompute=True, tol=1e-7, max_iter=100
        )
    return torch.from_numpy(coefficients).T.flip(0)
