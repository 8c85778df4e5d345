"""Finds the point of least divergence at every cost: a multiple-choice knapsack, by dynamic programming."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from heapq import heapify, heappop, heappush

import numpy as np

from automc.core import Point

Prices = Mapping[str, Mapping[int, float]]
"""A number for each option of each choice."""

_BUCKETS = 2000
_MOST_POINTS = 100
# Where on its first front the solver prices the options again, from the cheapest end.
_SECOND_REFERENCES = 0.15, 0.4


def solve(
    sensitivities: Prices,
    cost: Callable[[Point], float],
    first_prices: Sequence[Prices],
    refine: bool = True,
    buckets: int = _BUCKETS,
    start: Point | None = None,
) -> list[Point]:
    """The Pareto front of cost and summed sensitivity, cheapest first, over the options in `sensitivities`.

    Choices interact: a layer's cost depends on two widths and on its neighbours' precision. So the knapsack is solved
    with each of `first_prices`, and, to `refine` it, with the prices near some of its own answers. Such prices
    mislead where a layer's width, rank and bits multiply, so refining also takes a greedy path down from any
    `start`. All answers are costed in full.
    """

    def summed(point: Point) -> float:
        return sum(sensitivities[name][option] for name, option in point.items())

    answers = [point for prices in first_prices for point in _knapsack(sensitivities, prices, buckets)]
    front = pareto_front(answers, cost, summed)
    if not refine:
        return front
    answers = list(front)
    for place in _SECOND_REFERENCES:
        answers += _knapsack(sensitivities, price_options(sensitivities, cost, front[int(place * len(front))]), buckets)
    if start:
        answers += _greedy_path(sensitivities, cost, start)
    return pareto_front(answers, cost, summed)


def price_options(options: Mapping[str, Iterable[int]], cost: Callable[[Point], float], reference: Point) -> Prices:
    """The cost of `reference` with each option in turn."""
    own = cost(reference)
    return {
        name: {option: own if option == reference[name] else cost(reference | {name: option}) for option in each}
        for name, each in options.items()
    }


def pareto_front(
    points: Iterable[Point], cost: Callable[[Point], float], loss: Callable[[Point], float]
) -> list[Point]:
    """The points that none beats on both, cheapest first."""
    distinct = {tuple(point.values()): point for point in points}.values()
    front, least = [], np.inf
    for _, lost, _, point in sorted((cost(point), loss(point), at, point) for at, point in enumerate(distinct)):
        if lost < least:
            front.append(point)
            least = lost
    return front


def _greedy_path(sensitivities: Prices, cost: Callable[[Point], float], point: Point) -> Iterator[Point]:
    """Ever cheaper points, each by the one change that adds the least sensitivity for what it really saves.

    One change seldom makes another save more, so only the best is priced again (Minoux's lazy greedy, 1978).
    """

    def best_change(name: str) -> tuple[float, str, int] | None:
        options, present = sensitivities[name], cost(point)
        savings = {each: present - cost(point | {name: each}) for each in options if each != point[name]}
        harms = {each: options[each] - options[point[name]] for each in savings if savings[each] > 0}
        return min(((harms[each] / savings[each], name, each) for each in harms), default=None)

    changes = [change for name in sensitivities if (change := best_change(name))]
    heapify(changes)
    while changes:
        if (change := best_change(heappop(changes)[1])) is None:
            continue
        if not changes or change <= changes[0]:
            _, name, option = change
            point = point | {name: option}
            yield point
        heappush(changes, change)


def _knapsack(sensitivities: Prices, all_prices: Prices, buckets: int) -> list[Point]:
    prices = {name: np.array([all_prices[name][each] for each in options]) for name, options in sensitivities.items()}
    unit = sum(np.ptp(price) for price in prices.values()) / buckets or 1.0
    sizes = {name: np.round((price - price.min()) / unit).astype(int) for name, price in prices.items()}
    # least[b] is the least summed sensitivity of the choices so far, within b buckets.
    least = np.zeros(sum(size.max() for size in sizes.values()) + 1)
    picks = {}
    for name, options in sensitivities.items():
        tried = np.full((len(options), len(least)), np.inf)
        for row, size, sensitivity in zip(tried, sizes[name], options.values(), strict=True):
            row[size:] = least[: len(least) - size] + sensitivity
        picks[name], least = tried.argmin(0), tried.min(0)

    budgets = np.flatnonzero(np.diff(least, prepend=np.inf) < 0)
    budgets = budgets[np.unique(np.linspace(0, len(budgets) - 1, _MOST_POINTS).round().astype(int))]
    chosen = {}
    for name in reversed(list(sensitivities)):
        pick = picks[name][budgets]
        chosen[name] = np.array(list(sensitivities[name]))[pick].tolist()
        budgets = budgets - sizes[name][pick]
    return [{name: chosen[name][at] for name in sensitivities} for at in range(len(budgets))]
