"""What the report and MLflow both derive from a logged trial."""

from dataclasses import replace

from automc.core import Policy, Summary, Trial


def is_removed(layer: str, policy: Policy) -> bool:
    return any(f"{layer}.".startswith(f"{block}.") for block in policy.removed_blocks)


def timed_elsewhere(trial: Trial, summary: Summary) -> bool:
    """Whether it was timed on other hardware, before a resume."""
    return trial.hardware not in ("", summary.hardware)


def comparable(trial: Trial, summary: Summary) -> Trial:
    """A machine's speed drifts over a search, so a latency is shown as the baseline's over the trial's speed-up."""
    if not (trial.metrics and trial.speedup and summary.baseline) or timed_elsewhere(trial, summary):
        return trial
    baseline_ms = summary.baseline.latency_ms
    metrics = replace(trial.metrics, latency_ms=baseline_ms / trial.speedup)
    return replace(trial, metrics=metrics, baseline_latency_ms=baseline_ms)
