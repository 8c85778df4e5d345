"""The forecast that is recorded with a fine-tune when it is planned."""

from automc.core import Forecast
from automc.engine.planning._requests import Placement
from automc.engine.planning._surrogate import Candidate, Surrogate
from automc.engine.planning._time_budget import TimeBudget


def forecast(
    surrogate: Surrogate, budget: TimeBudget, placement: Placement, candidate: Candidate, seconds: float
) -> Forecast:
    """`seconds` are the request's."""
    before, _ = budget.overhead(placement)
    core_seconds = max(seconds - before, 0.0) * budget.training_cores(placement)
    return surrogate.forecast(candidate, core_seconds)
