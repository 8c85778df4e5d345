"""Each fine-tune's forecast beside its outcome."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from automc.core import Cost, Entry, Forecast, Metrics, Summary, Trial
from automc.tracking import _wording as wording
from automc.tracking._trials import timed_elsewhere

_AMOUNTS: dict[Cost, tuple[str, Callable[[float], str]]] = {
    "macs": ("MACs", wording.count),
    "params": ("Parameters", wording.count),
    "size_bytes": ("Size", wording.size),
}


class _FineTune(NamedTuple):
    """A fine-tune that has both a forecast and an outcome."""

    trial: Trial
    forecast: Forecast
    measured: Metrics


def forecast_rows(summary: Summary, trials: Sequence[Trial]) -> list[dict[str, str]]:
    """Each fine-tune's cells, by their headings. Empty for a run of a release that recorded no forecasts."""
    if not (baseline := summary.baseline):
        return []

    def lost(score: float) -> str:
        return wording.score(wording.drop(score, baseline.score, summary), like=baseline.score)

    rows = []
    for each in _fine_tunes(summary, trials):
        is_best = summary.best and summary.best.trial == each.trial.number
        cost, expected, measured = _cost(each, baseline)
        rows.append(
            {
                "Fine-tune": f"trial {each.trial.number}, {each.trial.fidelity}{' (best)' if is_best else ''}",
                "Loss forecast": lost(each.forecast.score),
                "Loss measured": lost(each.measured.score),
                f"{cost} forecast": expected,
                f"{cost} measured": measured,
            }
        )
    return rows


def forecast_verdict(summary: Summary, trials: Sequence[Trial]) -> str:
    """How far off the forecasts of the score were, and in which direction."""
    extra = [wording.drop(each.measured.score, each.forecast.score, summary) for each in _fine_tunes(summary, trials)]
    if not extra:
        return ""
    error = wording.points(fmean(map(abs, extra)), summary)
    if len(extra) == 1:
        return f"The fine-tune lost {error} {'more' if extra[0] > 0 else 'less'} than was forecast."
    worse = sum(each > 0 for each in extra)
    return (
        f"The forecasts of the score were off by {error} on average. "
        f"Of {len(extra)} fine-tunes, {worse or 'none'} lost more than was forecast."
    )


def _fine_tunes(summary: Summary, trials: Sequence[Trial]) -> list[_FineTune]:
    return [
        _FineTune(trial, trial.forecast, trial.metrics)
        for trial in trials
        if trial.forecast and trial.metrics and not timed_elsewhere(trial, summary)
    ]


def _cost(fine_tune: _FineTune, baseline: Entry) -> tuple[str, str, str]:
    """The cost's name, its forecast and its measurement."""
    cost, share = fine_tune.forecast.cost, fine_tune.forecast.share
    if cost == "latency_ms":
        return "Speed-up", f"{1 / max(share, 1e-9):.2f}×", f"{fine_tune.trial.speedup or 1:.2f}×"
    name, shown = _AMOUNTS[cost]
    return name, shown(share * getattr(baseline, cost)), shown(getattr(fine_tune.measured, cost))
