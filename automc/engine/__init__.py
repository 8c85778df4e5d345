"""Prepare, search and finish, on Ray Tune."""

from automc.engine._rebuild import rebuild
from automc.engine._search import run_search

__all__ = ["rebuild", "run_search"]
