"""Lays out a scatter plot. The report's template draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import quantiles

# The data's area, inside the template's 420 × 260 view box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 396, 12, 216


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    kind: str
    """Its CSS class. Only `trial` and `estimate` may be left out."""
    title: str


@dataclass(frozen=True)
class Plot:
    """All positions are in the view box's units."""

    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    left_out: int


def scatter(dots: Sequence[Dot], x_title: str, y_title: str, x_label: Callable[[float], str]) -> Plot | None:
    finite = [dot for dot in dots if math.isfinite(dot.x) and math.isfinite(dot.y)]
    if not finite:
        return None
    floor = _floor([dot.y for dot in finite])
    shown = [dot for dot in finite if dot.y >= floor or dot.kind not in ("trial", "estimate")]
    x_ticks, y_ticks = _ticks([0, *(dot.x for dot in shown)]), _ticks([dot.y for dot in shown])
    x, y = _scale(x_ticks, _LEFT, _RIGHT), _scale(y_ticks, _BOTTOM, _TOP)
    return Plot(
        x_title,
        y_title,
        [(x(tick), x_label(tick)) for tick in x_ticks],
        [(y(tick), f"{tick:g}") for tick in y_ticks],
        [replace(dot, x=x(dot.x), y=y(dot.y)) for dot in shown],
        len(finite) - len(shown),
    )


def _floor(values: Sequence[float]) -> float:
    """Tukey's outer fence: a few ruined trials would otherwise flatten all the others into a line."""
    if len(values) < 8:
        return -math.inf
    low, _, high = quantiles(values)
    return low - 3 * (high - low)


def _ticks(values: Sequence[float]) -> list[float]:
    """A few round numbers that span the values."""
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-12):
        high += max(abs(high) / 100, 1)
    rough = (high - low) / 5
    unit = 10 ** math.floor(math.log10(rough))
    step = next((unit * factor for factor in (1, 2, 5) if unit * factor >= rough), unit * 10)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(ticks: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)
