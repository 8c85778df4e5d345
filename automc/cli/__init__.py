"""The `automc` command: arguments in, one call, text out."""

from automc.cli._app import main

__all__ = ["main"]
