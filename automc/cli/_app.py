"""The commands. They import torch and Ray only once their input is known to be good, so mistakes show at once."""

import atexit
import gc
import json
import shlex
import sys
from contextlib import redirect_stdout
from importlib.metadata import version
from pathlib import Path
from time import monotonic
from typing import Annotated

import typer

from automc.cli import _runs as runs
from automc.cli._bench import bench
from automc.cli._exit import Status, reporting_failures, status_of_apply
from automc.cli._init import write_starter
from automc.core import to_json

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigPath = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Dotted, as in search.time=5m.")]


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
    config: ConfigPath,
    overrides: Overrides = None,
    detach: Annotated[bool, typer.Option("--detach", help="Submit it as a Ray Job to cluster.dashboard.")] = False,
) -> None:
    """Search for the model that best meets the config's goal.

    Exit status: 0 goal met, 1 failed, 2 bad input, 3 goal not met, 130 interrupted.
    """
    started = monotonic()
    with reporting_failures():
        from automc.config import load_config

        loaded = load_config(config, overrides or ())
        if detach:
            return runs.detach(loaded, config, overrides or ())

        from automc.engine import run_search

        summary = run_search(loaded, started)
    raise typer.Exit(Status[summary.status.upper()].value)


@app.command()
def apply(
    config: ConfigPath,
    overrides: Overrides = None,
    prune: Annotated[float | None, typer.Option(metavar="SHARE", help="Remove this share of the channels.")] = None,
    bits: Annotated[int | None, typer.Option(metavar="N", help="Store weights in 2 to 8 bits, or 16.")] = None,
    sparsity: Annotated[str | None, typer.Option(metavar="SHARE", help="Zero this share of weights, or 2:4.")] = None,
    policy: Annotated[Path | None, typer.Option(metavar="FILE", help="Apply this policy.json.")] = None,
) -> None:
    """Apply one fixed policy, and fine-tune it for search.time. train.epochs=0 does without training.

    The goal is reported, not enforced.
    """
    started = monotonic()
    with reporting_failures():
        from automc.cli._apply import read_request

        loaded, request = read_request(config, overrides or (), prune, bits, sparsity, policy)

        from automc.engine import run_search

        summary = run_search(loaded, started, request=request)
    raise typer.Exit(status_of_apply(summary).value)


@app.command()
def inspect(
    config: ConfigPath,
    overrides: Overrides = None,
    as_json: runs.AsJson = False,
) -> None:
    """Show each layer's cost, what can be pruned and quantized, and why the rest cannot."""
    started = monotonic()
    with reporting_failures():
        from automc.config import load_config

        loaded = load_config(config, overrides or ())

        from automc.engine import inspect
        from automc.tracking import Progress, print_inspection

        # The user's own code may print.
        with Progress(None, lambda: monotonic() - started, loaded.output) as progress, redirect_stdout(sys.stderr):
            progress.phase("Inspecting the model")
            inspection = inspect(loaded)
    if as_json:
        typer.echo(to_json(inspection, indent=2).decode())
    else:
        print_inspection(inspection)


for command in (bench, runs.status, runs.stop, runs.report, runs.ui):
    app.command()(command)


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from automc.config import json_schema

    typer.echo(json.dumps(json_schema(), indent=2))


def main() -> None:
    # Python would otherwise spend a second on collecting torch's objects, only to exit.
    atexit.register(gc.freeze)
    app(prog_name="automc")
