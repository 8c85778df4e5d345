"""Fills the report's template."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from automc.config import GoalConfig, load_config
from automc.core import InputError, Policy, Summary, Trial
from automc.store import REPORT, RunFolder
from automc.tracking import _wording as wording
from automc.tracking.report._code import loading_code
from automc.tracking.report._forecasts import forecast_rows, forecast_verdict
from automc.tracking.report._layers import explain, layer_rows
from automc.tracking.report._models import kept_models
from automc.tracking.report._outlook import outlook
from automc.tracking.report._plots import front_plots, progress_plot


def write_report(folder: RunFolder, summary: Summary) -> Path:
    """Writes `report.html` from the run folder alone, for a search in any state."""
    trials = folder.trials()
    goal, runtime, policy, code, file = None, "onnxruntime", None, "", ""
    # Without its config or its best model, the rest of a run can still be shown.
    with suppress(InputError):
        config = load_config(folder.path / "config.yaml")
        goal, runtime = config.goal, config.target.runtime
    if summary.best:
        policy = next((trial.policy for trial in trials if trial.number == summary.best.trial), None)
        with suppress(InputError):
            artifact = folder.read_model(summary.best.path)
            file = folder.shipped_file(summary.best.path)
            code = loading_code(runtime, artifact)
    folder.write_text(REPORT, render_report(summary, trials, policy, code, file, goal))
    return folder.path / REPORT


def render_report(
    summary: Summary,
    trials: Sequence[Trial],
    policy: Policy | None,
    code: str = "",
    file: str = "",
    goal: GoalConfig | None = None,
) -> str:
    """The report's HTML. `policy` and `file` are the best model's, and `code` runs that file."""
    environment = Environment(
        loader=PackageLoader("automc.tracking.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    errors = {str(trial.number): trial.error or "unknown" for trial in trials if trial.status == "failed"}
    return environment.get_template("report.html.jinja").render(
        summary=summary,
        policy=policy,
        code=code,
        file=file,
        wording=wording,
        explain=explain,
        models=kept_models(summary, trials),
        front_plots=front_plots(summary, trials, goal),
        progress_plot=progress_plot(summary, trials, goal),
        outlook=outlook(summary, trials, goal),
        forecasts=forecast_rows(summary, trials),
        forecast_verdict=forecast_verdict(summary, trials),
        layers=layer_rows(summary, trials, policy),
        failures=wording.by_reason(errors),
    )
