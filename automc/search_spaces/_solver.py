"""Finds the least damaging point at every cost: a multiple-choice knapsack, by dynamic programming."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from automc.core import Point

_BUCKETS = 2000
_MOST_POINTS = 100
_SECOND_REFERENCES = 0.15, 0.4


def solve(
    shares: Mapping[str, Mapping[int, float]], cost: Callable[[Point], float], around: Sequence[Point]
) -> list[Point]:
    """The points that none beats on both cost and damage, cheapest first. `shares` lists the options to choose from.

    Choices interact: a layer's cost depends on two widths and on its neighbours' precision. So the knapsack takes
    each choice's cost as it is near one of the points in `around`, and then near some of its own answers.
    All answers are priced in full.
    """
    first = _front(shares, cost, [point for reference in around for point in _knapsack(shares, cost, reference)])
    nearer = [first[int(place * len(first))] for place in _SECOND_REFERENCES]
    return _front(shares, cost, first + [point for reference in nearer for point in _knapsack(shares, cost, reference)])


def _front(
    shares: Mapping[str, Mapping[int, float]], cost: Callable[[Point], float], points: list[Point]
) -> list[Point]:
    found = {tuple(point.values()): point for point in points}
    priced = [
        (cost(point), sum(shares[name][option] for name, option in point.items()), at, point)
        for at, point in enumerate(found.values())
    ]
    front, least = [], np.inf
    for _, damage, _, point in sorted(priced):
        if damage < least:
            front.append(point)
            least = damage
    return front


def _knapsack(
    shares: Mapping[str, Mapping[int, float]], cost: Callable[[Point], float], reference: Point
) -> list[Point]:
    prices = {name: np.array([cost(reference | {name: option}) for option in shares[name]]) for name in shares}
    unit = sum(np.ptp(price) for price in prices.values()) / _BUCKETS or 1.0
    sizes = {name: np.round((price - price.min()) / unit).astype(int) for name, price in prices.items()}

    # least[b] is the least damage of the knobs so far, within b buckets.
    least = np.zeros(sum(size.max() for size in sizes.values()) + 1)
    picks = {}
    for name, options in shares.items():
        tried = np.full((len(options), len(least)), np.inf)
        for row, size, share in zip(tried, sizes[name], options.values(), strict=True):
            row[size:] = least[: len(least) - size] + share
        picks[name], least = tried.argmin(0), tried.min(0)

    budgets = np.flatnonzero(np.diff(least, prepend=np.inf) < 0)
    budgets = budgets[np.unique(np.linspace(0, len(budgets) - 1, _MOST_POINTS).round().astype(int))]
    chosen = {}
    for name in reversed(list(shares)):
        pick = picks[name][budgets]
        chosen[name] = np.array(list(shares[name]))[pick].tolist()
        budgets = budgets - sizes[name][pick]
    return [{name: chosen[name][at] for name in shares} for at in range(len(budgets))]
