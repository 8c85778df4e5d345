from difflib import get_close_matches
from pkgutil import resolve_name

from automc.controllers._controller import Controller
from automc.controllers._custom import Custom, load_controller
from automc.controllers._solver import SOLVER, SolverAlone
from automc.core import InputError, Space

# By name, so that only the chosen one's libraries are imported.
CONTROLLERS = {
    "auto": "_optuna:Tpe",
    "tpe": "_optuna:Tpe",
    "gp": "_optuna:Gp",
    "nsga2": "_optuna:Nsga2",
    "random": "_optuna:Random",
    "cmaes": "_cmaes:CmaEs",
    "ddpg": "_ddpg:Ddpg",
}


def check_controller(name_or_reference: str) -> None:
    """Refuses a user's controller that cannot be imported, before there is a space to build it from."""
    if name_or_reference not in (*CONTROLLERS, SOLVER):
        load_controller(name_or_reference)


def is_screened(name_or_reference: str) -> bool:
    """Whether the surrogates may revise its proposals. Those of the baselines, and the user's own, run as they are."""
    return name_or_reference in CONTROLLERS and name_or_reference != "random"


def make_controller(name_or_reference: str, space: Space, seed: int) -> Controller:
    """A built-in controller by its name, or the user's own from `file.py:Class`."""
    if name_or_reference == SOLVER:
        return SolverAlone(space, seed)
    if name_or_reference in CONTROLLERS:
        return resolve_name(f"{__package__}.{CONTROLLERS[name_or_reference]}")(space, seed)
    if ":" in name_or_reference:
        return Custom(name_or_reference, space, seed)
    nearest = "".join(f" Did you mean {name!r}?" for name in get_close_matches(name_or_reference, CONTROLLERS, 1))
    raise InputError(
        f"search.controller is {name_or_reference!r}, not one of {', '.join(CONTROLLERS)} or file.py:Class.{nearest}"
    )
