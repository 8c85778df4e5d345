"""Lays out a scatter plot. The report's template draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import quantiles

# The data's area, inside the template's 420 × 260 view box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 396, 12, 216
_MINOR = ("trial", "estimate")


@dataclass(frozen=True)
class Dot:
    x: float
    y: float
    kind: str
    """Its CSS class. Only `trial` and `estimate` may be left out."""
    title: str
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    missed: bool = False
    """It breaks one of the goal's constraints."""


@dataclass(frozen=True)
class Plot:
    """All positions are in the view box's units."""

    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    dots: list[Dot]
    left_out: list[str]


def scatter(
    dots: Sequence[Dot], x_title: str, y_title: str, x_label: Callable[[float], str], higher_is_better: bool = True
) -> Plot | None:
    finite = [dot for dot in dots if all(map(math.isfinite, (*_xs(dot), *_ys(dot))))]
    if not finite:
        return None
    sign = 1 if higher_is_better else -1
    kept = [sign * value for dot in finite if dot.kind not in _MINOR for value in _ys(dot)]
    floor = _floor([sign * dot.y for dot in finite], kept)
    shown = [dot for dot in finite if sign * dot.y >= floor or dot.kind not in _MINOR]
    x_ticks = _ticks([0, *(value for dot in shown for value in _xs(dot))], 5)
    y_ticks = _ticks([value for dot in shown for value in _ys(dot)], 6)
    x, y = _scale(x_ticks, _LEFT, _RIGHT), _scale(y_ticks, _BOTTOM, _TOP)
    return Plot(
        x_title,
        y_title + ("" if higher_is_better else " (lower is better)"),
        [(x(tick), x_label(tick)) for tick in x_ticks],
        [(y(tick), f"{tick:g}") for tick in y_ticks],
        [
            replace(dot, x=x(dot.x), y=y(dot.y), x_range=_span(x, dot.x_range), y_range=_span(y, dot.y_range))
            for dot in shown
        ],
        [f"{len(finite) - len(shown)} well behind the front"] if len(shown) < len(finite) else [],
    )


def _xs(dot: Dot) -> tuple[float, ...]:
    return dot.x, *(dot.x_range or ())


def _ys(dot: Dot) -> tuple[float, ...]:
    return dot.y, *(dot.y_range or ())


def _span(scale: Callable[[float], float], ends: tuple[float, float] | None) -> tuple[float, float] | None:
    return (scale(ends[0]), scale(ends[1])) if ends else None


def _floor(values: Sequence[float], kept: Sequence[float]) -> float:
    """Ruined or untrained trials would otherwise flatten the models that matter into a line."""
    if len(values) < 8:
        return -math.inf
    low, _, high = quantiles(values)
    spread = max(kept, default=0) - min(kept, default=0)
    # Tukey's outer fence serves where the kept models give no scale.
    return min(kept) - 2 * spread if spread else low - 3 * (high - low)


def _ticks(values: Sequence[float], steps: int) -> list[float]:
    """A few round numbers that span the values."""
    low, high = min(values), max(values)
    if math.isclose(low, high, rel_tol=1e-5, abs_tol=1e-30):
        high += abs(high) / 100 if abs(high) > 1e-30 else 1
    rough = (high - low) / steps
    unit = 10 ** math.floor(math.log10(rough))
    step = next((unit * factor for factor in (1, 2, 5) if unit * factor >= rough), unit * 10)
    return [index * step for index in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _scale(ticks: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0]), 1)
