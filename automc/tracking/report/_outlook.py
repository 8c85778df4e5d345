"""Whether more time would help, judged from the trial log by rules of thumb. Each answer states its evidence."""

from collections.abc import Sequence

from automc.config import GoalConfig
from automc.core import Origin, Summary, Trial
from automc.tracking import _wording as wording
from automc.tracking.report._models import bounds

_FEW_TRIALS = 10
# A smaller share of the reward is within the noise of a timing.
_REAL_GAIN = 0.03


def outlook(summary: Summary, trials: Sequence[Trial], goal: GoalConfig | None) -> str:
    """Says whether more time would help. Empty for a search that has not ended, and for `automc apply`."""
    best = next((trial for trial in trials if summary.best and trial.number == summary.best.trial), None)
    if not best or summary.status not in ("met", "unmet") or any(trial.origin == Origin.APPLIED for trial in trials):
        return ""
    scored = [trial for trial in trials if trial.number and trial.metrics and trial.reward is not None]
    # A language model's solver needs few trials.
    if len(scored) < _FEW_TRIALS and not summary.preset:
        return f"Probably. The search scored only {len(scored)} trial{'' if len(scored) == 1 else 's'}."
    if near := _within_reach(summary, scored, best, bounds(summary, goal).get("score")):
        return f"Probably. {near}"
    cutoff = summary.seconds * 2 / 3
    early = [trial for trial in trials if trial.started + trial.seconds <= cutoff]
    last_third = f"the search's last {wording.duration(summary.seconds - cutoff)}"
    if not best.met:
        return f"Perhaps not: none of {len(scored)} trials met the goal. Relaxing it is the surer way."
    leader = max((trial for trial in early if trial.met and not trial.estimate), key=_reward, default=None)
    if leader is None or _is_clearly_better(best, leader, summary, goal):
        return f"Possibly. The result still improved in {last_third}."
    return f"Probably not much. Nothing in {last_third} did clearly better than trial {leader.number}."


def _within_reach(summary: Summary, scored: Sequence[Trial], best: Trial, worst_score: float | None) -> str:
    """Names a better trial that lacks less score than a long fine-tune has already won back for another."""
    scores = {trial.number: trial.metrics.score for trial in scored if trial.metrics and not trial.estimate}
    if worst_score is None:
        return ""
    recovered = 0.0
    for trial in scored:
        if trial.fidelity == "long" and trial.number in scores and trial.parent in scores:
            recovered = max(recovered, wording.drop(scores[trial.parent], scores[trial.number], summary))
    parents = {trial.parent for trial in scored if trial.fidelity == "long"}
    for trial in sorted(scored, key=_reward, reverse=True):
        if trial.number not in scores or trial.fidelity == "long" or trial.number in parents:
            continue
        lacks = wording.drop(scores[trial.number], worst_score, summary)
        if 0 < lacks <= recovered and (not best.met or _reward(trial) > _reward(best) * (1 + _REAL_GAIN)):
            return (
                f"Trial {trial.number}, at {trial.speedup or 1:.2f}× the baseline's speed, misses the goal by "
                f"{wording.points(lacks, summary)} and had no long fine-tune. "
                f"One won back {wording.points(recovered, summary)} in this search."
            )
    return ""


def _is_clearly_better(trial: Trial, other: Trial, summary: Summary, goal: GoalConfig | None) -> bool:
    gain = _reward(trial) - _reward(other)
    if goal and goal.maximize:
        return gain > (summary.standard_error or 0)
    return gain > _REAL_GAIN * abs(_reward(other))


def _reward(trial: Trial) -> float:
    return trial.reward or 0.0
