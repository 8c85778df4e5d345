"""Who chooses: Optuna's samplers, an evolution strategy, an actor-critic, or the user's own."""

from automc.controllers._controller import Controller
from automc.controllers._importances import importances
from automc.controllers._registry import check_controller, is_screened, make_controller
from automc.controllers._solver import SOLVER

__all__ = ["SOLVER", "Controller", "check_controller", "importances", "is_screened", "make_controller"]
