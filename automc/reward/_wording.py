"""A goal, and a miss of it, in words."""

from automc.core import Metrics
from automc.reward._goal import COSTS, Goal


def describe(goal: Goal) -> str:
    objective = f"minimize {goal.config.minimize}" if goal.minimized else "maximize the score"
    parts = ["maximize a custom reward" if goal.custom else objective]
    if goal.config.max_drop is not None:
        parts.append(f"losing at most {goal.config.max_drop:g} point{'s' * (goal.config.max_drop != 1)}")
    return ", ".join(parts + [f"with {name} at most {_amount(name, limit)}" for name, limit in goal.limits.items()])


def explain_miss(goal: Goal, nearest: Metrics) -> str:
    misses = [
        f"it loses {goal.baseline.score - nearest.score:.2f} points, and goal.max_drop is {goal.config.max_drop:g}"
        if name == "max_drop"
        else f"its {name} is {_amount(name, getattr(nearest, COSTS[name]))}, "
        f"and goal.limits.{name} is {_amount(name, goal.limits[name])}"
        for name, excess in goal.judge(nearest).excess.items()
        if excess > 0
    ]
    return f"The nearest miss is kept: {'; '.join(misses)}. Relax the goal, or raise search.time."


def _amount(name: str, value: float) -> str:
    if name == "latency":
        return f"{value:.3g} ms"
    return f"{value / 1000:,.1f} kB" if name == "size" else f"{value * (2 if name == 'flops' else 1):,.0f}"
