"""Prepare, search and finish, on Ray Tune."""

from automc.engine._inspect import inspect
from automc.engine._rebuild import export, rebuild
from automc.engine._search import run_search

__all__ = ["export", "inspect", "rebuild", "run_search"]
