"""A goal, and a miss of it, in words."""

from automc.core import Metrics
from automc.reward._goal import COSTS, Goal


def describe(goal: Goal) -> str:
    objective = f"{'maximize' if goal.higher_is_better else 'minimize'} the score"
    objective = f"minimize {goal.config.minimize}" if goal.minimized else objective
    parts = ["maximize a custom reward" if goal.custom else objective]
    if goal.config.max_drop is not None:
        parts.append(f"losing at most {_loss(goal, goal.config.max_drop, 'g')}")
    return ", ".join(parts + [f"with {name} at most {_amount(name, limit)}" for name, limit in goal.limits.items()])


def explain_miss(goal: Goal, nearest: Metrics) -> str:
    misses = [
        f"it loses {_loss(goal, goal.drop(nearest.score), '.2f')}, and goal.max_drop is {goal.config.max_drop:g}"
        if name == "max_drop"
        else f"its {name} is {_amount(name, getattr(nearest, COSTS[name]))}, "
        f"and goal.limits.{name} is {_amount(name, goal.limits[name])}"
        for name, excess in goal.judge(nearest).excess.items()
        if excess > 0
    ]
    return f"The nearest miss is kept: {'; '.join(misses)}. Relax the goal, or raise search.time."


def _loss(goal: Goal, amount: float, form: str) -> str:
    if not goal.out_of_100:
        return f"{amount:.3g} of its score"
    return f"{amount:{form}} {'point' if amount == 1 else 'points'}"


def _amount(name: str, value: float) -> str:
    if name == "latency":
        return f"{value:.3g} ms"
    return f"{value / 1000:,.1f} kB" if name == "size" else f"{value * (2 if name == 'flops' else 1):,.0f}"
