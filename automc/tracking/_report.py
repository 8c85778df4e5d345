from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from automc.core import LayerPolicy, Policy, Summary, Trial
from automc.tracking import _wording as wording
from automc.tracking._plot import Dot, Plot, scatter

_COSTS = (
    ("latency_ms", "Latency", wording.latency),
    ("macs", "MACs", wording.count),
    ("size_bytes", "Size", wording.size),
)


@dataclass(frozen=True)
class _Layer:
    name: str
    width: int | None
    """Its channels in the untouched model."""
    policy: LayerPolicy | None
    removed: bool
    left_whole: str


def render_report(summary: Summary, trials: Sequence[Trial], policy: Policy | None) -> str:
    """`report.html`, for a search in any state. `policy` is the best model's."""
    environment = Environment(
        loader=PackageLoader("automc.tracking", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html.jinja").render(
        summary=summary,
        policy=policy,
        wording=wording,
        front_plots=_front_plots(summary, trials),
        progress_plot=_progress_plot(summary, trials),
        layers=_layers(summary, trials, policy),
        failures=_failures(trials),
    )


def _front_plots(summary: Summary, trials: Sequence[Trial]) -> list[Plot]:
    # Later dots are drawn over earlier ones.
    entries = [*(("front", entry) for entry in summary.front), ("baseline", summary.baseline), ("best", summary.best)]
    kept = {entry.trial: (kind, entry) for kind, entry in entries if entry}
    models = [(t.number, _kind(t), t.metrics) for t in trials if t.metrics and t.number not in kept]
    models += [(number, kind, entry) for number, (kind, entry) in kept.items()]
    plots = []
    for cost, title, label in _COSTS:
        dots = [Dot(getattr(metrics, cost), metrics.score, kind, f"trial {number}") for number, kind, metrics in models]
        plots.append(scatter(dots, title, summary.metric or "score", label))
    return [plot for plot in plots if plot]


def _progress_plot(summary: Summary, trials: Sequence[Trial]) -> Plot | None:
    kinds = {entry.trial: "front" for entry in summary.front}
    kinds |= {entry.trial: kind for kind, entry in (("baseline", summary.baseline), ("best", summary.best)) if entry}
    dots = [
        Dot((t.started + t.seconds) / 60, t.reward, kinds.get(t.number, _kind(t)), f"trial {t.number}")
        for t in trials
        if t.reward is not None
    ]
    return scatter(dots, "Minutes spent", "reward", "{:g}".format)


def _kind(trial: Trial) -> str:
    return "estimate" if trial.estimate else "trial"


def _layers(summary: Summary, trials: Sequence[Trial], policy: Policy | None) -> list[_Layer]:
    if policy is None:
        return []
    untouched = next((trial.policy.layers for trial in trials if trial.number == 0), {})
    return [
        _Layer(
            name,
            untouched[name].channels if name in untouched else None,
            policy.layers.get(name, untouched.get(name)),
            any(f"{name}.".startswith(f"{block}.") for block in policy.removed_blocks),
            summary.left_whole.get(name, ""),
        )
        for name in dict.fromkeys([*untouched, *policy.layers, *summary.left_whole])
    ]


def _failures(trials: Sequence[Trial]) -> dict[str, list[int]]:
    """The failed trials' numbers, by their cause."""
    failures: dict[str, list[int]] = {}
    for trial in trials:
        if trial.status == "failed":
            failures.setdefault(trial.error or "unknown", []).append(trial.number)
    return failures
