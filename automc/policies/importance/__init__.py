"""Channel importance: the ways to order a group's channels, by their names in `methods.prune`.

Each takes `(model, structure, inputs, loss, out_of_time)`, and gives a Ranking for every group. Once `out_of_time()`,
the groups that remain are ranked by magnitude.
"""

from collections.abc import Callable

from automc.policies.importance._discrimination import by_discrimination
from automc.policies.importance._fisher import by_fisher, measure_fisher
from automc.policies.importance._lasso import by_lasso
from automc.policies.importance._proximal import by_proximal_gradient
from automc.policies.importance._ranker import Ranker
from automc.policies.importance._ranking import Loss, Ranking, by_magnitude
from automc.policies.importance._reconstruction import by_reconstruction

__all__ = ["RANKINGS", "Loss", "Ranker", "Ranking", "by_fisher", "measure_fisher"]

RANKINGS: dict[str, Callable[..., dict[str, Ranking]]] = {
    "magnitude": by_magnitude,
    "reconstruct": by_reconstruction,
    "lasso": by_lasso,
    "proximal": by_proximal_gradient,
    "discrimination": by_discrimination,
}
