"""What was done to each layer of the best model, and why."""

from collections.abc import Sequence
from dataclasses import dataclass

from automc.core import ChoiceEffect, LayerPolicy, Policy, Summary, Trial, has_model_args
from automc.tracking import _wording as wording
from automc.tracking._trials import is_removed


@dataclass(frozen=True)
class LayerRow:
    """One row of the report's table of layers."""

    name: str
    width: int | None
    """Its channels in the untouched model."""
    policy: LayerPolicy | None
    removed: bool
    reasons: list[str]


def layer_rows(summary: Summary, trials: Sequence[Trial], policy: Policy | None) -> list[LayerRow]:
    # With other arguments, the best model does not have the baseline's layers.
    if policy is None or has_model_args(policy.overrides):
        return []
    untouched = next((trial.policy.layers for trial in trials if trial.number == 0), {})
    effects: dict[str, list[str]] = {}
    for effect in summary.effects:
        for name in effect.layers:
            effects.setdefault(name, []).append(explain(effect))
    rows = []
    for name in dict.fromkeys([*untouched, *policy.layers]):
        removed, reasons = is_removed(name, policy), effects.get(name, [])
        if not removed and name in summary.left_whole:
            reasons.append(f"Stays whole: {summary.left_whole[name]}.")
        if not removed and name in summary.left_float:
            reasons.append(f"Stays float: {summary.left_float[name]}.")
        if summary.effects and not reasons and untouched.get(name, LayerPolicy(0)).type:
            reasons.append("The search had no other type to choose for it.")
        elif summary.effects and not reasons:
            reasons.append("The search had no narrower width to choose for it, or `space` rules one out.")
        width = untouched[name].channels if name in untouched else None
        rows.append(LayerRow(name, width, policy.layers.get(name, untouched.get(name)), removed, reasons))
    return rows


def explain(effect: ChoiceEffect) -> str:
    """A sentence on what a choice saves, and what it risks."""
    if effect.saving <= 0:
        saving = "no time" if effect.cost == "latency_ms" else "nothing"
    elif effect.cost == "latency_ms":
        saving = wording.latency(effect.saving)
    elif effect.cost == "size_bytes":
        saving = wording.size(effect.saving)
    else:
        saving = f"{wording.count(effect.saving)} {'MACs' if effect.cost == 'macs' else 'parameters'}"
    verb = "saves" if effect.taken else "would save"
    return f"{effect.change[:1].upper()}{effect.change[1:]} {verb} {saving}, at sensitivity {effect.sensitivity:.2g}."
