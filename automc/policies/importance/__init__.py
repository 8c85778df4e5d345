"""The ways to choose channels, by their names in `methods.prune`. Each gives a Ranking for every group."""

from collections.abc import Callable
from typing import Any

from torch import nn

from automc.core import Structure
from automc.policies.importance._discrimination import by_discrimination
from automc.policies.importance._lasso import by_lasso
from automc.policies.importance._proximal import by_proximal_gradient
from automc.policies.importance._ranking import Loss, Ranking, by_magnitude
from automc.policies.importance._reconstruction import by_reconstruction

__all__ = ["RANKINGS", "Loss", "Ranking"]

RANKINGS: dict[str, Callable[[nn.Module, Structure, Any, Loss], dict[str, Ranking]]] = {
    "magnitude": by_magnitude,
    "reconstruct": by_reconstruction,
    "lasso": by_lasso,
    "proximal": by_proximal_gradient,
    "discrimination": by_discrimination,
}
