from dataclasses import replace
from time import time

from automc.core import Artifact, ModelFile
from automc.engine.planning._requests import Placement, TrialRequest
from automc.engine.planning._time_budget import TimeBudget


def resumed_order(
    schedule: TimeBudget, placement: Placement, all_the_time: bool, epochs: float | None = None
) -> TrialRequest:
    """Goes on with the fine-tune whose checkpoint the ledger holds. Each checkpoint is tried only once."""
    ledger = schedule.ledger
    checkpoint, ledger.checkpoint = ledger.checkpoint, None
    assert checkpoint
    trial = checkpoint.trial
    # One that lost its node is in the log as failed.
    number = ledger.new_number() if trial.number in ledger.standings.trials else trial.number
    before, after = schedule.overhead(placement)
    left = schedule.seconds_left() - after
    return TrialRequest(
        replace(trial, number=number, started=ledger.clock.spent(), losses=(), scores=()),
        Artifact(ModelFile(b""), ModelFile(checkpoint.weights), trial.policy, checkpoint.manifest),
        left if all_the_time else min(checkpoint.seconds_left + before, left),
        epochs,
        time() + left,
        checkpoint.progress,
    )
