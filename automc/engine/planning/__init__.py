"""Which trial comes next, and the time budget. Plain values only: no model, torch or Ray."""

from automc.engine.planning._clock import Clock
from automc.engine.planning._fine_tune_planner import FineTunePlanner
from automc.engine.planning._fixed_policy_planner import FixedPolicyPlanner
from automc.engine.planning._history import BASELINE, TrialHistory
from automc.engine.planning._hyperparameters import acts_before_training, defaults, shaping
from automc.engine.planning._profile import ModelProfile, ProblemSize
from automc.engine.planning._requests import Placement, Planner, TrialRequest
from automc.engine.planning._search_planner import SearchPlanner
from automc.engine.planning._surrogate import Surrogate
from automc.engine.planning._time_budget import ACTOR_START_SECONDS, TimeBudget
from automc.engine.planning._type_planners import TypeFineTunePlanner, TypeSearchPlanner, will_train
from automc.engine.planning._type_surrogate import TypeProfile, TypeSurrogate

__all__ = [
    "ACTOR_START_SECONDS",
    "BASELINE",
    "Clock",
    "FineTunePlanner",
    "FixedPolicyPlanner",
    "ModelProfile",
    "Placement",
    "Planner",
    "ProblemSize",
    "SearchPlanner",
    "Surrogate",
    "TimeBudget",
    "TrialHistory",
    "TrialRequest",
    "TypeFineTunePlanner",
    "TypeProfile",
    "TypeSearchPlanner",
    "TypeSurrogate",
    "acts_before_training",
    "defaults",
    "shaping",
    "will_train",
]
