"""How a search ended, and the documents that say so."""

from math import ceil
from typing import Any

from automc.config import Config, dump_config
from automc.controllers import importances
from automc.core import AutomcError
from automc.engine._hyperparameters import searched_hyperparameters
from automc.engine.planning._history import BASELINE
from automc.engine.planning._time_budget import TimeBudget
from automc.engine.results._recorder import RunRecorder
from automc.reward import explain_miss
from automc.store import RunFolder
from automc.tracking import write_report

_SECONDS_FOR_A_TRIAL = 45


def conclusion(schedule: TimeBudget) -> dict[str, Any]:
    """The fields of the summary that are known only at the end."""
    ledger, standings = schedule.ledger, schedule.ledger.standings
    scored = [trial for trial in standings.attempts if trial.metrics]
    if not scored and (failed := [trial for trial in standings.attempts if trial.error]):
        raise AutomcError(f"Every trial failed. The last said: {failed[-1].error}")
    if not scored or ledger.best is None:
        needed = ceil((2 * ledger.clock.spent() + _SECONDS_FOR_A_TRIAL) / 60)
        return {"status": "unmet", "reason": f"No trial fitted in the time. It needs about search.time={needed}m."}

    metrics = standings.metrics(ledger.best)
    met = standings.goal.judge(metrics).met
    dimensions = searched_hyperparameters(schedule.survey.workload)
    tuned = [(trial.point, trial.reward or 0.0) for trial in scored if trial.fidelity == "short"]
    return {
        "status": "met" if met else "unmet",
        "reason": None if met else explain_miss(standings.goal, metrics),
        "importances": importances(dimensions, tuned) if dimensions else {},
    }


def doubts(schedule: TimeBudget) -> list[str]:
    """What went wrong without stopping the search."""
    best, epochs = schedule.ledger.best, schedule.config.train.epochs
    tuned = [trial for trial in schedule.ledger.standings.attempts if trial.fidelity != "repaired"]
    found = []
    if failed := [
        trial for trial in tuned if trial.error and (trial.fidelity == "long" or not any(t.metrics for t in tuned))
    ]:
        found.append(f"Fine-tuning failed, in trial {failed[-1].number}: {failed[-1].error}")
    if best and best.number == BASELINE and any(trial.metrics for trial in schedule.ledger.standings.attempts):
        found.append("No trial did better for the goal than the baseline. Raise search.time, or relax the goal.")
    if best and (best.fidelity == "short" or best.origin == "applied") and epochs != "auto":
        done = best.examples / len(schedule.survey.workload.subject.train)
        if done < 0.99 * epochs:
            found.append(f"Time ran out for the best trial after {done:.1f} of its {epochs:g} epochs.")
    return found


def write_documents(config: Config, ledger: RunRecorder, folder: RunFolder) -> None:
    policy = ledger.best.policy if ledger.best else None
    write_report(folder, ledger.summary)
    if policy and config.space is None:
        name = f"{config.name}-best"
        winner = config.fixed(policy.overrides).model_copy(
            update={"name": name, "output": config.output.with_name(name)}
        )
        folder.write_text("best-config.yaml", dump_config(winner))
