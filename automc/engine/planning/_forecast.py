"""The forecast that is recorded with a fine-tune when it is planned."""

from automc.core import Forecast
from automc.engine.planning._profile import ModelProfile
from automc.engine.planning._requests import Placement
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.engine.planning._time_budget import TimeBudget


def forecast(
    profile: ModelProfile, budget: TimeBudget, placement: Placement, candidate: Candidate, seconds: float
) -> Forecast | None:
    """`seconds` are the request's. Without compression there is nothing to forecast from."""
    if not budget.compresses:
        return None
    before, _ = budget.overhead(placement)
    core_seconds = max(seconds - before, 0.0) * budget.training_cores(placement)
    return Surrogate(profile, budget.size, budget.history).forecast(candidate, core_seconds)
