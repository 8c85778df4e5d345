"""The fine-tunes that run beside a round's own, on cores that would not make that one faster."""

from collections.abc import Sequence
from math import exp
from statistics import NormalDist

from automc.core import Point, Range
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.reward import Goal

# The deviation of the logarithm of the rivals' forecast drops, about the round's own.
_SPREAD = 0.25
_RATE_FACTORS = (1.6, 1 / 1.6, 2.5, 1 / 2.5, 1.25, 1 / 1.25)


def other_policies(
    chosen: Candidate,
    candidates: Sequence[Candidate],
    count: int,
    surrogate: Surrogate,
    goal: Goal,
    core_seconds: float,
) -> list[Candidate]:
    """Bolder and safer ones, so that one lands near the goal's bound. Without such a bound, the next best."""
    if count <= 0:
        return []
    fitting = [each for each in candidates if each.point != chosen.point and surrogate.load(each.point) <= 1]
    # By the forecast drop, so that each policy is listed last with its best parent.
    forecasts = [(goal.drop(surrogate.score(each, core_seconds)), each) for each in fitting]
    forecasts.sort(key=lambda forecast: -forecast[0])
    left = list({tuple(sorted(each.point.items())): (drop, each) for drop, each in forecasts}.values())
    if goal.config.max_drop is None and not goal.custom:
        return [each for _, each in sorted(left, key=lambda forecast: forecast[0])[:count]]

    own, rivals = goal.drop(surrogate.score(chosen, core_seconds)), []
    for index in range(count):
        # One more than half are bolder: the round's own policy has a margin already.
        allowed = own * exp(_SPREAD * NormalDist().inv_cdf((index + 1.5) / (count + 1)))
        if within := [at for at, (drop, _) in enumerate(left) if drop <= allowed]:
            rivals.append(left.pop(min(within, key=lambda at: surrogate.cost(left[at][1].point, goal.costs[0])))[1])
    return rivals


def other_rates(hyperparameters: Point, rates: Range, count: int) -> list[Point]:
    """The hyperparameters with other learning rates. Short fine-tunes cannot tell which suits a long one."""
    own = hyperparameters[rates.name]
    others = [own * factor for factor in _RATE_FACTORS]
    # Only a range that the config left open can have been tuned beyond.
    if rates.low <= own <= rates.high:
        others = list(dict.fromkeys(min(max(rate, rates.low), rates.high) for rate in others))
    return [hyperparameters | {rates.name: rate} for rate in others if rate != own][:count]
