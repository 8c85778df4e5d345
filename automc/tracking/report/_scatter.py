"""Lays out a scatter plot. The report's template draws it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import quantiles

# The data's area, inside the template's 420 × 260 view box.
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 396, 12, 216
_LETTER_WIDTH, _LINE_HEIGHT, _DOT_ROOM = 7.0, 13.0, 6.0
_FEWEST_FOR_QUARTILES = 8

Box = tuple[float, float, float, float]
"""Left, top, right and bottom."""


@dataclass(frozen=True)
class Dot:
    """One model in a plot."""

    x: float
    y: float
    kind: str
    """Its CSS class."""
    title: str
    name: str = ""
    """Written beside it. A dot without one is left out if it lies far behind the rest."""
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    missed: bool = False
    """It breaks one of the goal's constraints."""


@dataclass(frozen=True)
class Axis:
    """What one of a plot's axes shows."""

    title: str
    label: Callable[[float], str] = "{:g}".format
    limit: float | None = None
    """The goal's bound on it."""


@dataclass(frozen=True)
class Label:
    """A dot's name, placed by the left end of its baseline."""

    x: float
    y: float
    text: str
    kind: str
    leader: Box | None
    """The two ends of a line to its dot, where it is not level with it."""


@dataclass(frozen=True)
class Plot:
    """A scatter plot that is ready to draw. All positions are in the view box's units."""

    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    x_limit: float | None
    y_limit: float | None
    dots: list[Dot]
    labels: list[Label]
    left_out: list[str]


def scatter(dots: Sequence[Dot], across: Axis, up: Axis, higher_is_better: bool = True) -> Plot | None:
    finite = [dot for dot in dots if all(map(math.isfinite, (*_xs(dot), *_ys(dot))))]
    if not finite:
        return None
    sign = 1 if higher_is_better else -1
    named = [sign * value for dot in finite if dot.name for value in _ys(dot)]
    floor = _floor([sign * dot.y for dot in finite], named)
    shown = [dot for dot in finite if dot.name or sign * dot.y >= floor]
    x_ticks = _ticks([0, across.limit or 0, *(value for dot in shown for value in _xs(dot))], 5)
    y_values = [value for dot in shown for value in _ys(dot)]
    if up.limit is not None:
        y_values.append(up.limit)
    y_ticks = _ticks(y_values, 6)
    x, y = _scale(x_ticks, _LEFT, _RIGHT), _scale(y_ticks, _BOTTOM, _TOP)
    placed = [
        replace(dot, x=x(dot.x), y=y(dot.y), x_range=_span(x, dot.x_range), y_range=_span(y, dot.y_range))
        for dot in shown
    ]
    return Plot(
        x_title=across.title,
        y_title=up.title if higher_is_better else f"{up.title} (lower is better)",
        x_ticks=[(x(tick), across.label(tick)) for tick in x_ticks],
        y_ticks=[(y(tick), up.label(tick)) for tick in y_ticks],
        x_limit=None if across.limit is None else x(across.limit),
        y_limit=None if up.limit is None else y(up.limit),
        dots=placed,
        labels=_labels([dot for dot in placed if dot.name]),
        left_out=[f"{len(finite) - len(shown)} well behind the front"] if len(shown) < len(finite) else [],
    )


def _labels(dots: Sequence[Dot]) -> list[Label]:
    """Puts each name where it covers the least of the named dots and the other names. The last dot chooses first."""
    taken = [(dot.x - _DOT_ROOM, dot.y - _DOT_ROOM, dot.x + _DOT_ROOM, dot.y + _DOT_ROOM) for dot in dots]
    labels = []
    for dot in reversed(dots):
        box = min(_places(dot), key=lambda place: sum(_overlap(place, other) for other in taken))
        taken.append(box)
        left, top, right, bottom = (round(edge, 1) for edge in box)
        leader = None
        if not top <= dot.y <= bottom:
            leader = (dot.x, dot.y, left if left > dot.x else right, (top + bottom) / 2)
        labels.append(Label(left, bottom - 2.5, dot.name, dot.kind, leader))
    return labels


def _places(dot: Dot) -> list[Box]:
    """Where a dot's name fits inside the view box, the nearest first."""
    width, places = _LETTER_WIDTH * len(dot.name), []
    for lines in (0, -1, 1, -2, 2, -3, 3):
        top = dot.y + (lines - 0.5) * _LINE_HEIGHT
        for left in (dot.x + _DOT_ROOM + 2, dot.x - _DOT_ROOM - 2 - width):
            if left >= _LEFT and left + width <= _RIGHT + 24 and 0 <= top <= _BOTTOM - _LINE_HEIGHT / 2:
                places.append((left, top, left + width, top + _LINE_HEIGHT))
    return places


def _overlap(one: Box, other: Box) -> float:
    width = min(one[2], other[2]) - max(one[0], other[0])
    height = min(one[3], other[3]) - max(one[1], other[1])
    return max(width, 0) * max(height, 0)


def _xs(dot: Dot) -> tuple[float, ...]:
    return dot.x, *(dot.x_range or ())


def _ys(dot: Dot) -> tuple[float, ...]:
    return dot.y, *(dot.y_range or ())


def _span(scale: Callable[[float], float], ends: tuple[float, float] | None) -> tuple[float, float] | None:
    return (scale(ends[0]), scale(ends[1])) if ends else None


def _floor(values: Sequence[float], named: Sequence[float]) -> float:
    """The least value that is shown. Far worse trials would flatten the models that matter into a line."""
    if len(values) < _FEWEST_FOR_QUARTILES:
        return -math.inf
    if spread := max(named, default=0) - min(named, default=0):
        return min(named) - 2 * spread
    # Tukey's outer fence serves where the named models give no scale.
    low, _, high = quantiles(values)
    return low - 3 * (high - low)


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
