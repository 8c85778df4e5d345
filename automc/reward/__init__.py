"""The goal: what a result is worth, and whether it is good enough."""

from automc.reward._front import choose_front
from automc.reward._goal import COSTS, Goal, Reward
from automc.reward._wording import describe, explain_miss

__all__ = ["COSTS", "Goal", "Reward", "choose_front", "describe", "explain_miss"]
