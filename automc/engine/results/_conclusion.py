"""How a search ended, and the documents that say so."""

from dataclasses import replace
from math import ceil
from typing import Any

from automc.config import Config, dump_config
from automc.controllers import importances
from automc.core import AutomcError, Choice, Origin, Range, Summary, Trial
from automc.engine.planning import BASELINE, TimeBudget, defaults, shaping
from automc.policies.methods import caveats
from automc.reward import explain_miss
from automc.store import RunFolder
from automc.tracking import write_report

# The least time that holds a trial at all leaves none to search or to train in.
_TIME_TO_BE_USEFUL = 3
_CLEAR_STANDARD_ERRORS = 2


def enough_time(budget: TimeBudget) -> str:
    """The setting with which a search that had no time for its trials would have."""
    least = budget.clock.budget + budget.seconds_lacking()
    return f"search.time={ceil(_TIME_TO_BE_USEFUL * least / 60)}m"


def conclusion(
    budget: TimeBudget, hyperparameters: tuple[Choice | Range, ...], unchanged: str | None
) -> dict[str, Any]:
    """The fields of the summary that are known only at the end. `unchanged` is why `apply` compressed nothing."""
    history, best = budget.history, budget.history.best
    scored = [trial for trial in history.attempts if trial.metrics]
    if not scored and (failed := [trial for trial in history.attempts if trial.error]):
        raise AutomcError(f"Every trial failed. The last said: {failed[-1].error}")
    if not scored or best is None:
        return {"status": "unmet", "reason": f"No trial fitted in the time. It needs about {enough_time(budget)}."}

    reason = None
    if unchanged:
        reason = unchanged
    elif not history.goal.judge(history.metrics(best)).met:
        reason = explain_miss(history.goal, history.metrics(best))
    elif _won_uncompressed(budget):
        reason = (
            "Nothing was compressed: no trial both met the goal and beat the original. "
            "Raise search.time, or relax the goal."
        )
    tuned = [(trial.point, trial.reward or 0.0) for trial in scored if trial.fidelity == "short"]
    return {
        "status": "unmet" if reason else "met",
        "reason": reason,
        "importances": importances(hyperparameters, tuned) if hyperparameters and budget.every_trial_trains else {},
    }


def closing_warnings(budget: TimeBudget) -> list[str]:
    """What went wrong without stopping the search."""
    history, best, epochs = budget.history, budget.history.best, budget.config.train.epochs
    searched = [trial for trial in history.attempts if not trial.is_reference]
    tuned = [trial for trial in searched if trial.fidelity != "repaired"]
    failed = [trial for trial in tuned if trial.error and (trial.fidelity == "long" or not _any_scored(tuned))]
    warnings = caveats(best.policy.settings) if best else []
    if history.int8 and searched and searched[-1].error and not _any_scored(searched):
        reference = history.int8.point.get("preset", "plain int8")
        warnings.append(f"Every trial but {reference} failed. The last said: {searched[-1].error}")
    elif failed:
        warnings.append(f"Fine-tuning failed, in trial {failed[-1].number}: {failed[-1].error}")
    if best and best.number == BASELINE and _any_scored(history.attempts) and not _won_uncompressed(budget):
        warnings.append("No trial did better for the goal than the baseline. Raise search.time, or relax the goal.")
    if best and (best.fidelity == "short" or best.origin == Origin.APPLIED) and epochs != "auto":
        done = best.examples / budget.size.train_examples
        if done < 0.99 * epochs:
            warnings.append(f"Time ran out for the best trial after {done:.1f} of its {epochs:g} epochs.")
    return warnings


def warnings_from_the_test_set(budget: TimeBudget, scores: dict[int, float], standard_error: float) -> list[str]:
    """Says so where the best model keeps to `max_drop` on validation, and clearly does not on the test set."""
    goal, best, allowed = budget.history.goal, budget.history.best, budget.config.goal.max_drop
    if not (best and best.metrics) or allowed is None or not {BASELINE, best.number} <= scores.keys():
        return []
    lost = goal.direction * (scores[BASELINE] - scores[best.number])
    if goal.judge(best.metrics).met and lost > allowed + _CLEAR_STANDARD_ERRORS * standard_error:
        return [
            f"The best model loses {lost:.3g} on the test set, where goal.max_drop allows {allowed:g} on validation. "
            "If your data is more like the test set, validate on such data, or lower goal.max_drop."
        ]
    return []


def write_documents(config: Config, summary: Summary, best: Trial | None, folder: RunFolder) -> None:
    write_report(folder, summary)
    if best and config.space is None:
        name = f"{config.name}-best"
        renamed = {"name": name, "output": config.output.with_name(name)}
        folder.write_text(
            "best-config.yaml", dump_config(config.fixed(best.policy.overrides).model_copy(update=renamed))
        )


def _won_uncompressed(budget: TimeBudget) -> bool:
    """Whether the best has the original's very architecture, in a search for a cheaper one."""
    history = budget.history
    if not (history.best and budget.compresses and history.goal.minimized):
        return False
    best, original = history.best.policy, history.trials[BASELINE].policy
    usual = defaults(budget.config.hyperparameters())
    reshaped = any(value != usual.get(key) for key, value in shaping(best.overrides).items())
    return not reshaped and replace(best, overrides={}) == replace(original, overrides={})


def _any_scored(trials: list[Trial]) -> bool:
    return any(trial.metrics for trial in trials)
