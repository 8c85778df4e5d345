"""Which dots the report's plots hold."""

from collections.abc import Sequence
from dataclasses import replace

from automc.config import GoalConfig
from automc.core import Summary, Trial
from automc.tracking import _wording as wording
from automc.tracking._trials import comparable, timed_elsewhere
from automc.tracking.report._models import KeptModel, bounds, kept_models
from automc.tracking.report._scatter import Axis, Dot, Plot, scatter

_COSTS = {
    "latency_ms": Axis("Latency", wording.latency),
    "macs": Axis("Multiply-adds (MACs)", wording.count),
    "size_bytes": Axis("File size", wording.size),
    "params": Axis("Parameters", wording.count),
}
# A search that minimizes a cost is rewarded with the baseline's cost over the model's.
_REWARDS = {
    "latency": "Speed-up over the baseline",
    "size": "Times smaller than the baseline",
    "params": "Times fewer parameters",
    "macs": "Times fewer multiply-adds",
    "flops": "Times fewer multiply-adds",
}


def front_plots(summary: Summary, trials: Sequence[Trial], goal: GoalConfig | None) -> list[Plot]:
    """The validation score against each cost."""
    kept, limits = _best_last(summary, trials), bounds(summary, goal)
    others = [comparable(trial, summary) for trial in trials if trial.metrics and trial.number not in kept]
    elsewhere = {trial.number for trial in trials if trial.number and trial.metrics and timed_elsewhere(trial, summary)}
    up = Axis(_score_title(summary), limit=limits.get("score"))
    plots = []
    for cost, axis in _COSTS.items():
        if cost == "params" and cost not in limits and not (goal and goal.minimize == cost):
            continue
        hidden = elsewhere if cost == "latency_ms" else set()
        dots = [
            _trial_dot(trial, getattr(trial.metrics, cost), trial.metrics.score)
            for trial in others
            if trial.metrics and trial.number not in hidden
        ]
        dots += [_kept_dot(model, cost, summary) for number, model in kept.items() if number not in hidden]
        if plot := scatter(dots, replace(axis, limit=limits.get(cost)), up, summary.higher_is_better):
            if hidden:
                plot.left_out.append(f"{len(hidden)} timed on other hardware")
            plots.append(plot)
    return plots


def progress_plot(summary: Summary, trials: Sequence[Trial], goal: GoalConfig | None) -> Plot | None:
    """What the search maximizes, against time."""
    kept = _best_last(summary, trials)
    by_score = bool(goal and goal.maximize)
    if by_score:
        up = Axis(_score_title(summary), limit=bounds(summary, goal).get("score"))
    elif goal and goal.minimize:
        up = Axis(_REWARDS[goal.minimize], "{:g}×".format)
    else:
        up = Axis("The goal's reward (higher is better)")
    dots = {}
    for trial in trials:
        if trial.metrics and trial.reward is not None:
            minutes = (trial.started + trial.seconds) / 60
            dots[trial.number] = _trial_dot(trial, minutes, trial.metrics.score if by_score else trial.reward)
    for number, model in kept.items():
        if number in dots:
            dots[number] = replace(dots.pop(number), kind=model.kind, name=model.name)
    return scatter(list(dots.values()), Axis("Minutes spent"), up, summary.higher_is_better or not by_score)


def _score_title(summary: Summary) -> str:
    return f"Validation {summary.metric or 'score'}"


def _best_last(summary: Summary, trials: Sequence[Trial]) -> dict[int, KeptModel]:
    """Later dots are drawn over earlier ones."""
    models = sorted(kept_models(summary, trials), key=lambda model: model.kind == "best")
    return {model.entry.trial: model for model in models}


def _trial_dot(trial: Trial, x: float, y: float) -> Dot:
    kind = "estimate" if trial.estimate else "trial"
    return Dot(x, y, kind, f"trial {trial.number}: {wording.score(y)}", missed=not trial.met)


def _kept_dot(model: KeptModel, cost: str, summary: Summary) -> Dot:
    entry = model.entry
    title = f"trial {entry.trial}: {wording.score(entry.score)}"
    dot = Dot(getattr(entry, cost), entry.score, model.kind, title, model.name, missed=model.missed)
    if error := wording.standard_error(entry, summary):
        dot = replace(dot, y_range=(dot.y - error, dot.y + error))
    low, high = entry.speedup_range or (0, 0)
    if cost == "latency_ms" and 0 < low < high:
        dot = replace(dot, x_range=(dot.x * entry.speedup / high, dot.x * entry.speedup / low))
    return dot
