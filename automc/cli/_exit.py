"""How a command's outcome becomes its exit status."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

import typer

from automc.core import AutomcError, InputError, Summary


class Status(IntEnum):
    """A command's exit status."""

    MET = 0
    FAILED = 1
    BAD_INPUT = 2
    UNMET = 3
    INTERRUPTED = 130


def status_of_apply(summary: Summary) -> Status:
    """The exit status of `apply`: success if it made a changed model, whether or not that meets the goal."""
    if summary.best is None or summary.best.trial == 0 or (summary.reason or "").startswith("Nothing was compressed"):
        return Status.UNMET
    return Status.MET


@contextmanager
def reporting_failures() -> Iterator[None]:
    """Expected failures end in a message; only a bug shows a traceback."""
    # Schedulers and `docker stop` send SIGTERM, and deserve the clean stop that Ctrl-C gets.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except AutomcError as error:
        typer.echo(f"error: {error}", err=True)
        status = Status.BAD_INPUT if isinstance(error, InputError) else Status.FAILED
        raise typer.Exit(status.value) from None
    except KeyboardInterrupt:
        typer.echo("interrupted", err=True)
        raise typer.Exit(Status.INTERRUPTED.value) from None
    finally:
        signal.signal(signal.SIGTERM, previous)
