"""Prepare, search and finish, on Ray Tune. Names load on first use, since following a run must not wait for torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from automc.engine._caller import keeping_the_callers_state
    from automc.engine._inspect import inspect
    from automc.engine._rebuild import export, rebuild
    from automc.engine._search import run_search
    from automc.engine.service._control import current_summary, detach, stop

__all__ = [
    "current_summary",
    "detach",
    "export",
    "inspect",
    "keeping_the_callers_state",
    "rebuild",
    "run_search",
    "stop",
]

_MODULES = {
    "current_summary": "service._control",
    "detach": "service._control",
    "export": "_rebuild",
    "inspect": "_inspect",
    "keeping_the_callers_state": "_caller",
    "rebuild": "_rebuild",
    "run_search": "_search",
    "stop": "service._control",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
