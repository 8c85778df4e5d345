import math
from collections.abc import Sequence

from automc.controllers._coordinates import encode
from automc.core import Choice, Point, Range

_FEWEST = 10


def importances(dimensions: Sequence[Choice | Range], observations: Sequence[tuple[Point, float]]) -> dict[str, float]:
    """How much each dimension matters for a high reward, as shares that sum to 1, the largest first.

    This is PED-ANOVA (Watanabe et al. 2023). Points may hold other dimensions too. Empty if there is too little to say.
    """
    known = [(encode(dimensions, point), reward) for point, reward in observations if math.isfinite(reward)]
    if len(known) < _FEWEST or any(len(set(column)) < 2 for column in zip(*known, strict=True)):
        return {}

    # Optuna is slow to import, and `automc.Controller` should not wait for it.
    from optuna.importance import PedAnovaImportanceEvaluator, get_param_importances
    from optuna.trial import create_trial

    from automc.controllers._study import create_study, distributions

    study, space = create_study(), distributions(dimensions)
    study.add_trials(
        create_trial(params=dict(zip(space, coordinates, strict=True)), distributions=space, value=reward)
        for coordinates, reward in known
    )
    # The default, the best tenth, is only a handful of trials here.
    shares = get_param_importances(study, evaluator=PedAnovaImportanceEvaluator(target_quantile=0.25))
    return {name: float(share) for name, share in shares.items()}
