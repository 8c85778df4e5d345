"""What automc's values are called in MLflow, within MLflow's limits on names and lengths."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

from mlflow.utils.validation import MAX_ENTITY_KEY_LENGTH, MAX_PARAM_VAL_LENGTH

from automc.config import without_credentials
from automc.core import LayerPolicy, Metrics, Summary, Trial
from automc.tracking._trials import is_removed

_REMOVED = LayerPolicy(channels=0, bits=0, activation_bits=0)


def as_text(values: Mapping[str, Any]) -> dict[str, str]:
    """Parameters or tags, with nested mappings under dotted names. The limit on parameters is the tighter one."""
    return {_name(key): _text(value)[:MAX_PARAM_VAL_LENGTH] for key, value in _flatten(values).items()}


def trial_params(trial: Trial, untouched: Sequence[str]) -> dict[str, str]:
    policy = trial.policy
    # Parallel coordinates leave out a run that lacks one of their parameters.
    removed = {name: _REMOVED for name in untouched if is_removed(name, policy)}
    layers = {name: asdict(layer) for name, layer in (removed | policy.layers).items()}
    return as_text({"layers": layers, "removed_blocks": ", ".join(policy.removed_blocks) or "none"} | policy.overrides)


def trial_metrics(trial: Trial) -> dict[str, float]:
    measured = asdict(trial.metrics) if trial.metrics else {}
    return _known(measured | {"reward": trial.reward, "divergence": trial.divergence, "speedup": trial.speedup})


def trial_tags(trial: Trial) -> dict[str, str]:
    names = ("fidelity", "origin", "estimate", "met", "parent", "hardware", "error")
    return as_text(_known({name: getattr(trial, name) for name in names}))


def summary_metrics(summary: Summary) -> dict[str, float]:
    names = [*(field.name for field in fields(Metrics)), "test_score", "speedup"]
    entries = {"baseline.": summary.baseline, "": summary.best}
    measured = {prefix + name: getattr(entry, name) for prefix, entry in entries.items() if entry for name in names}
    return _known(measured | _flatten({"seconds": summary.seconds, "trials": asdict(summary.trials)}))


def summary_tags(summary: Summary) -> dict[str, str]:
    return as_text({name: getattr(summary, name) or "" for name in ("status", "goal", "reason", "metric", "hardware")})


def _known(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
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
