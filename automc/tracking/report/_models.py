"""The models that the report names, and the bounds that the goal sets on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from automc.config import GoalConfig
from automc.core import Entry, Summary, Trial
from automc.reward import COSTS, Goal


@dataclass(frozen=True)
class KeptModel:
    """A model in the run folder, as a row of the table and a named dot in the plots."""

    entry: Entry
    kind: str
    """`best`, `baseline`, `int8` or `front`."""
    name: str
    missed: bool


def kept_models(summary: Summary, trials: Sequence[Trial]) -> list[KeptModel]:
    """The baseline, plain int8, and then the front from its slowest model."""
    missed = {trial.number for trial in trials if trial.metrics and not trial.met}
    roles = {"best": summary.best, "baseline": summary.baseline, "int8": summary.int8}
    entries = [summary.baseline, summary.int8, *sorted(summary.front, key=lambda entry: entry.speedup), summary.best]
    models: dict[int, KeptModel] = {}
    for entry in entries:
        if entry is None or entry.trial in models:
            continue
        held = {role: holder for role, holder in roles.items() if holder and holder.trial == entry.trial}
        kind = next(iter(held), "front")
        name = ", ".join(held).replace("int8", summary.preset or "int8") or f"trial {entry.trial}"
        models[entry.trial] = KeptModel(held.get(kind, entry), kind, name, entry.trial in missed)
    return list(models.values())


def bounds(summary: Summary, goal: GoalConfig | None) -> dict[str, float]:
    """The worst score and the largest costs that the goal allows, by the names of `Metrics`' fields."""
    if goal is None or summary.baseline is None:
        return {}
    judge = Goal(goal, summary.baseline, higher_is_better=summary.higher_is_better)
    found: dict[str, float] = {COSTS[name]: limit for name, limit in judge.limits.items()}
    if goal.max_drop is not None:
        found["score"] = summary.baseline.score - judge.direction * goal.max_drop
    return found
