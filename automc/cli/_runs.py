"""The commands that act on a run folder. None imports torch."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from automc import engine
from automc.cli._exit import reporting_failures
from automc.core import InputError, to_json

if TYPE_CHECKING:
    from automc.config import Config

Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, such as runs/NAME.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]


def detach(config: "Config", file: Path, overrides: Sequence[str]) -> None:
    job, node = engine.detach(config, file, overrides)
    typer.echo(f"Submitted job {job.submission_id} to {job.dashboard}.")
    if node:
        typer.echo(f"Its driver runs on this machine ({node}).")
    else:
        typer.echo(
            "This machine is not a node of that cluster, so the driver runs on the head. "
            f"{Path.cwd()}, the config and the files that it names must have the same paths there."
        )
    run = shlex.quote(str(config.output))
    typer.echo(f"\n    automc status {run}\n    automc stop {run}")


def status(run: Run, as_json: AsJson = False) -> None:
    """Show a search's progress, or how it ended."""
    from automc.store import RunFolder
    from automc.tracking import print_status

    with reporting_failures():
        summary = engine.current_summary(RunFolder(run))
    if as_json:
        typer.echo(to_json(summary, indent=2).decode())
    else:
        print_status(summary, run)


def stop(
    run: Run,
    wait: Annotated[float, typer.Option(metavar="SECONDS", min=0, help="How long a clean stop may take.")] = 60,
) -> None:
    """Stop a search, so that it can be resumed."""
    from automc.store import RunFolder

    with reporting_failures():
        stopped = engine.stop(RunFolder(run), wait)
    typer.echo("Stopped. The same search command resumes it." if stopped else f"No search is running in {run}.")


def report(run: Run) -> None:
    """Write report.html again, and print its path."""
    from automc.store import RunFolder
    from automc.tracking import write_report

    with reporting_failures():
        folder = RunFolder(run)
        try:
            typer.echo(write_report(folder, folder.require_summary()))
        except OSError as error:
            raise InputError(f"cannot write the report in {run}: {error.strerror}") from None


def ui(
    run: Annotated[Path | None, typer.Argument(metavar="[RUN]", help="A run folder, or a folder of runs.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 5000, or a free one.")] = None,
) -> None:
    """Serve MLflow's UI on this machine, to compare trials."""
    from automc.tracking import show_ui

    with reporting_failures():
        show_ui(run, port, typer.echo)
