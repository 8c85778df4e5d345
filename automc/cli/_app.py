"""Commands import torch and Ray only once their input is known to be good, so that mistakes are reported at once."""

import json
import shlex
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from automc.cli._exit import Status, reporting_failures
from automc.cli._init import write_starter

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"automc {version('automc')}")
        raise typer.Exit


@app.callback()
def automc(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Search for a faster or smaller version of a PyTorch model. Start with `automc init DIR`."""


@app.command()
def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it does not exist.")]) -> None:
    """Write a starter that runs with no download."""
    with reporting_failures():
        accuracy = write_starter(folder)
    typer.echo(f"Wrote a digit classifier ({accuracy:.1f}% on validation) and its config to {folder}. Next:\n")
    typer.echo(f"    automc search {shlex.quote(str(folder / 'config.yaml'))}")


@app.command()
def search(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[key=value ...]", help="Dotted, as in search.time=5m.")
    ] = None,
) -> None:
    """Search for the model that best meets the config's goal.

    Exit status: 0 goal met, 1 failed, 2 bad input, 3 goal not met, 130 interrupted.
    """
    started = monotonic()
    with reporting_failures():
        from automc.config import load_config

        loaded = load_config(config, overrides or ())

        from automc.engine import run_search

        summary = run_search(loaded, started)
    raise typer.Exit(Status[summary.status.upper()].value)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from automc.config import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


def main() -> None:
    app(prog_name="automc")
