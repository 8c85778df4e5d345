"""What automc's values are called in MLflow, within MLflow's limits on names and lengths."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from mlflow.utils.mlflow_tags import MLFLOW_RUN_NAME
from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH

from automc.config import without_credentials
from automc.core import Entry, LayerPolicy, Metrics, Summary, Trial
from automc.tracking import _wording as wording
from automc.tracking._trials import is_removed

_REMOVED = LayerPolicy(channels=0, bits=0, activation_bits=0)


def as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Parameters or tags, with nested mappings under dotted names. The limit on parameters is the tighter one."""
    return {_name(key): _text(value)[:MAX_PARAM_VAL_LENGTH] for key, value in _flatten(values).items()}


def trial_params(trial: Trial, untouched: Sequence[str]) -> dict[str, str]:
    policy = trial.policy
    # Parallel coordinates leave out a run that lacks one of their parameters.
    layers = dict.fromkeys((name for name in untouched if is_removed(name, policy)), _REMOVED) | policy.layers
    values: dict[str, dict[str, Any]] = {name: _known(asdict(layer)) for name, layer in layers.items()}
    for name in values:
        if f"{name}.factors" in trial.point:
            values[name].setdefault("rank", 0)
    if any(layer.type for layer in layers.values()):
        values = {name: {"type": layer.type or "removed"} for name, layer in layers.items()}
    blocks = ", ".join(policy.removed_blocks) or "none"
    return as_text({"layers": values, "removed_blocks": blocks, **policy.settings, **policy.overrides})


def trial_metrics(trial: Trial, summary: Summary | None) -> dict[str, float]:
    metrics: dict[str, Any] = trial.other_scores | (asdict(trial.metrics) if trial.metrics else {})
    metrics |= {"reward": trial.reward, "divergence": trial.divergence, "speedup": trial.speedup}
    for entry in _places(trial, summary).values():
        metrics["test_score"] = entry.test_score
    return _known(metrics)


def trial_tags(trial: Trial, summary: Summary | None) -> dict[str, str]:
    names = ("fidelity", "origin", "estimate", "met", "parent", "hardware", "error")
    tags = _known({name: getattr(trial, name) for name in names})
    places = _places(trial, summary)
    tags |= {mark: True for mark in ("best", "front") if mark in places}
    tags["result"] = _result(trial, places)
    if trial.traceback:
        # Its end says the most.
        tags["traceback"] = without_credentials(trial.traceback)[-MAX_PARAM_VAL_LENGTH:]
    # Only the name shows in every one of the UI's views.
    notes: list[str] = ["best"] if "best" in places else []
    if "int8" in places:
        notes.append(trial.point.get("preset", "int8"))
    if trial.estimate:
        notes.append("estimate")
    tags[MLFLOW_RUN_NAME] = f"trial-{trial.number} ({', '.join(notes)})" if notes else f"trial-{trial.number}"
    return as_text(tags)


def entry_metrics(entry: Entry) -> dict[str, float]:
    names = [*(field.name for field in fields(Metrics)), "test_score", "speedup", "prompt_tokens_per_second"]
    return entry.other_scores | _known({name: getattr(entry, name) for name in names})


def summary_metrics(summary: Summary) -> dict[str, float]:
    metrics: dict[str, Any] = {"seconds": summary.seconds, "trials": asdict(summary.trials)}
    if summary.baseline:
        metrics["baseline"] = entry_metrics(summary.baseline)
    if summary.int8:
        metrics["int8"] = entry_metrics(summary.int8)
    if summary.best:
        metrics |= entry_metrics(summary.best)
    return _flatten(metrics)


def summary_tags(summary: Summary) -> dict[str, str]:
    tags = {name: getattr(summary, name) or "" for name in ("status", "goal", "reason", "metric", "hardware")}
    return as_text(tags | {"best_trial": summary.best.trial if summary.best else ""})


def description(summary: Summary, links: Mapping[str, str]) -> str:
    """The result as Markdown, in which users' text stays text."""
    text = " ".join([*map(wording.one_line, wording.outcome(summary)), wording.one_line(summary.reason or "")])
    escaped = re.sub(r"[\\`*_\[\]<>&!|~#:]", lambda found: f"&#{ord(found[0])};", without_credentials(text.strip()))
    return escaped + "\n\n" + " · ".join(f"[{label}]({page})" for label, page in links.items())


def _places(trial: Trial, summary: Summary | None) -> dict[str, Entry]:
    """The trial's entries in the summary, by their roles."""
    if summary is None:
        return {}
    roles = [("best", summary.best), ("int8", summary.int8), *(("front", entry) for entry in summary.front)]
    return {role: entry for role, entry in roles if entry and entry.trial == trial.number}


def _result(trial: Trial, places: Mapping[str, Entry]) -> str:
    """A trial's outcome, as a tag.

    In alphabetical order these run from the best trial to the worst, so the UI can sort by them.
    """
    if "best" in places:
        return "best"
    if "int8" in places:
        return "int8"
    if trial.status != "completed":
        return f"trial {trial.status}"
    if trial.estimate:
        return "rough estimate"
    if not trial.met:
        return "misses the goal"
    return "front" if "front" in places else "meets the goal"


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= _flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _name(key: str) -> str:
    name = re.sub(r"^\.|[^\w.\- ]", "_", key)
    if name == key and 0 < len(name) <= MAX_ENTITY_KEY_LENGTH:
        return name
    # The digest keeps apart names that differ only in what was replaced or cut.
    digest = hashlib.sha256(key.encode()).hexdigest()[:8]
    return f"{name[: MAX_ENTITY_KEY_LENGTH - 9]}-{digest}"


def _text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else without_credentials(str(value))
