from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from automc.core import LayerPolicy, Policy, Summary, Trial
from automc.store import REPORT, RunFolder
from automc.tracking import _wording as wording
from automc.tracking._report_code import loading_code
from automc.tracking._report_plots import front_plots, progress_plot
from automc.tracking._trials import is_removed


@dataclass(frozen=True)
class _Layer:
    name: str
    width: int | None
    """Its channels in the untouched model."""
    policy: LayerPolicy | None
    removed: bool
    left_whole: str


def write_report(folder: RunFolder, summary: Summary) -> Path:
    """From the run folder alone, for a search in any state."""
    trials = folder.trials()
    policy = next((trial.policy for trial in trials if summary.best and trial.number == summary.best.trial), None)
    folder.write_text(REPORT, render_report(summary, trials, policy, loading_code(folder)))
    return folder.path / REPORT


def render_report(summary: Summary, trials: Sequence[Trial], policy: Policy | None, code: str = "") -> str:
    """`policy` is the best model's, and `code` runs its file."""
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
        code=code,
        wording=wording,
        front_plots=front_plots(summary, trials),
        progress_plot=progress_plot(summary, trials),
        layers=_layers(summary, trials, policy),
        failures=_failures(trials),
    )


def _layers(summary: Summary, trials: Sequence[Trial], policy: Policy | None) -> list[_Layer]:
    # With other arguments, the best model does not have the baseline's layers.
    if policy is None or any(key.startswith("model.args.") for key in policy.overrides):
        return []
    untouched = next((trial.policy.layers for trial in trials if trial.number == 0), {})
    return [
        _Layer(
            name,
            untouched[name].channels if name in untouched else None,
            policy.layers.get(name, untouched.get(name)),
            is_removed(name, policy),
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
