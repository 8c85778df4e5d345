from collections.abc import Mapping
from math import log

from automc.core import Cost, Metrics


def choose_front(models: Mapping[int, Metrics], cost: Cost, keep: int, most: int, direction: int = 1) -> list[int]:
    """The Pareto front of score and cost, cheapest first, thinned to `most` models. `keep` is always among them."""
    front: list[int] = []
    merits = {number: direction * metrics.score for number, metrics in models.items()}
    for number in sorted(models, key=lambda number: (getattr(models[number], cost), -merits[number], number)):
        if number == keep or all(merits[number] > merits[other] for other in front):
            front.append(number)

    def gap_left(at: int) -> float:
        before, after = (max(getattr(models[front[side]], cost), 1e-9) for side in (at - 1, at + 1))
        return log(after / before)

    while len(front) > most:
        inner = [at for at in range(1, len(front) - 1) if front[at] != keep]
        if inner:
            del front[min(inner, key=gap_left)]
        else:
            del front[-1 if front[0] == keep else 0]
    return front
