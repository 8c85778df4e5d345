"""Which dots the report's plots hold."""

from collections.abc import Sequence
from dataclasses import replace

from automc.core import Entry, Metrics, Summary, Trial
from automc.tracking import _wording as wording
from automc.tracking._plot import Dot, Plot, scatter
from automc.tracking._trials import comparable

_COSTS = (
    ("latency_ms", "Latency", wording.latency),
    ("macs", "MACs", wording.count),
    ("size_bytes", "Size", wording.size),
)


def front_plots(summary: Summary, trials: Sequence[Trial]) -> list[Plot]:
    kept = _kept(summary)
    models: dict[int, tuple[str, Metrics]] = {
        trial.number: (_kind(trial), metrics)
        for trial in trials
        if trial.number not in kept and (metrics := comparable(trial, summary).metrics)
    }
    models.update(kept)
    elsewhere = {trial.number for trial in trials if trial.number and trial.hardware not in ("", summary.hardware)}
    plots = []
    for cost, title, label in _COSTS:
        hidden = elsewhere & models.keys() if cost == "latency_ms" else set()
        dots = [_dot(number, *model, cost, summary) for number, model in models.items() if number not in hidden]
        if plot := scatter(dots, title, summary.metric or "score", label, summary.higher_is_better):
            notes = [f"{len(hidden)} timed on other hardware"] if hidden else []
            plots.append(replace(plot, left_out=plot.left_out + notes))
    return plots


def progress_plot(summary: Summary, trials: Sequence[Trial]) -> Plot | None:
    kinds = {number: kind for number, (kind, _) in _kept(summary).items()}
    dots = [
        Dot(
            (t.started + t.seconds) / 60, t.reward, kinds.get(t.number, _kind(t)), f"trial {t.number}", missed=not t.met
        )
        for t in sorted(trials, key=lambda trial: trial.number in kinds)
        if t.reward is not None
    ]
    return scatter(dots, "Minutes spent", "reward", "{:g}".format)


def _kept(summary: Summary) -> dict[int, tuple[str, Entry]]:
    """With the best last, since later dots are drawn over earlier ones."""
    kept: dict[int, tuple[str, Entry]] = {}
    for kind, entries in (("front", summary.front), ("baseline", [summary.baseline]), ("best", [summary.best])):
        for entry in filter(None, entries):
            kept.pop(entry.trial, None)
            kept[entry.trial] = kind, entry
    return kept


def _dot(number: int, kind: str, metrics: Metrics, cost: str, summary: Summary) -> Dot:
    dot = Dot(getattr(metrics, cost), metrics.score, kind, f"trial {number}: {wording.score(metrics.score)}")
    if not isinstance(metrics, Entry):
        return dot
    if error := summary.standard_error:
        dot = replace(dot, y_range=(dot.y - error, dot.y + error))
    low, high = metrics.speedup_range or (0, 0)
    if cost == "latency_ms" and 0 < low < high:
        dot = replace(dot, x_range=(dot.x * metrics.speedup / high, dot.x * metrics.speedup / low))
    return dot


def _kind(trial: Trial) -> str:
    return "estimate" if trial.estimate else "trial"
