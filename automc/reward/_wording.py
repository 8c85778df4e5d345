"""A goal, and a miss of it, in words."""

from automc.core import Metrics
from automc.reward._goal import COSTS, Goal


def describe(goal: Goal) -> str:
    if goal.custom:
        parts = ["maximize a custom reward"]
    elif goal.minimized:
        parts = [f"minimize {goal.config.minimize}"]
    else:
        parts = ["maximize the score" if goal.higher_is_better else "minimize the score"]
    if goal.config.max_drop is not None:
        parts.append(f"losing at most {_loss(goal, goal.config.max_drop, 'g')}")
    return ", ".join(parts + [f"with {name} at most {_amount(name, limit)}" for name, limit in goal.limits.items()])


def explain_miss(goal: Goal, nearest: Metrics) -> str:
    misses = [_miss(goal, nearest, name) for name, excess in goal.judge(nearest).excess.items() if excess > 0]
    return f"The nearest miss is kept: {'; '.join(misses)}. Relax the goal, or raise search.time."


def _miss(goal: Goal, nearest: Metrics, name: str) -> str:
    if name == "max_drop":
        loss = _loss(goal, goal.drop(nearest.score), ".2f")
        return f"it loses {loss}, and goal.max_drop is {goal.config.max_drop:g}"
    cost, limit = getattr(nearest, COSTS[name]), goal.limits[name]
    return f"its {name} is {_amount(name, cost)}, and goal.limits.{name} is {_amount(name, limit)}"


def _loss(goal: Goal, amount: float, form: str) -> str:
    if not goal.out_of_100:
        return f"{amount:.3g} of its score"
    return f"{amount:{form}} {'point' if amount == 1 else 'points'}"


def _amount(name: str, value: float) -> str:
    if name == "latency":
        return f"{value:.3g} ms"
    return f"{value / 1000:,.1f} kB" if name == "size" else f"{value * (2 if name == 'flops' else 1):,.0f}"
