"""`automc bench`."""

import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from automc.cli._exit import reporting_failures
from automc.core import InputError

if TYPE_CHECKING:
    from automc.runtimes import Comparison


def bench(
    files: Annotated[list[Path], typer.Argument(metavar="FILE ...", help="ONNX or GGUF files, the baseline first.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
    threads: Annotated[int, typer.Option(min=1, metavar="N", help="Threads for each file.")] = 1,
    batch_size: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Default: the file's or its manifest's, else 1.")
    ] = None,
    runtime: Annotated[str, typer.Option(metavar="NAME", help="As target.runtime.")] = "onnxruntime",
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,128", help="An input's shape. Default: from manifest.json beside the file."),
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="For all the files together.")] = 10.0,
) -> None:
    """Time exported files side by side."""
    with reporting_failures():
        shapes = dict(_parse_shape(text, batch_size) for text in shape or ())
        if not 0 < seconds < math.inf:
            raise InputError(f"--seconds must be above 0, not {seconds:g}")
        if not runtime:
            raise InputError("--runtime needs a name")
        if missing := [file for file in files if not file.is_file()]:
            raise InputError(f"{missing[0]} is not a file")

        from automc.config import TargetConfig
        from automc.runtimes import compare_files

        target = TargetConfig(runtime=runtime, threads=threads)
        results = compare_files(files, target, shapes, batch_size, seconds)
    if as_json:
        typer.echo(json.dumps([asdict(result) for result in results], indent=2))
    else:
        _print_table(results)


def _parse_shape(text: str, batch_size: int | None) -> tuple[str, list[int]]:
    match = re.fullmatch(r"(.+)=([1-9][0-9]*(, ?[1-9][0-9]*)*)", text)
    if match is None:
        raise InputError(f"--shape takes an input's name and its sizes, as in input_ids=1,128, not {text!r}")
    sizes = [int(size) for size in match[2].split(",")]
    if batch_size not in (None, sizes[0]):
        raise InputError(f"--shape {text} does not begin with --batch-size {batch_size}")
    return match[1], sizes


def _print_table(results: "list[Comparison]") -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    headings = "Quiet ms", "Median", "p95", "Speed-up (95%)", "Examples/s", "Size"
    figures = (Column(heading, justify="right", no_wrap=True) for heading in headings)
    table = Table(Column("File", overflow="fold"), *figures, box=None, pad_edge=False)
    for result in results:
        times = (f"{time:.3f}" for time in (result.latency_ms, result.median_ms, result.p95_ms))
        interval = " ({:.2f}–{:.2f})".format(*result.speedup_range) if result.speedup_range else ""
        speedup = "1.00×" if result is results[0] else f"{result.speedup:.2f}×{interval}"
        table.add_row(result.file, *times, speedup, f"{result.throughput:,.0f}", decimal(result.size_bytes))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 400  # A file's name stays on its line.
    console.print(table)
    typer.echo(f"\n{results[0].hardware}; threads: {results[0].threads}")
    for line in dict.fromkeys(map(_inputs_line, results)):
        typer.echo(line)
    for result in results:
        if result.cpu_fallback is not None:
            typer.echo(f"Fell back to the CPU: {result.cpu_fallback:.1%} of the nodes of {result.file}")


def _inputs_line(result: "Comparison") -> str:
    notes = dict.fromkeys(result.assumed_shapes, " (assumed; set it with --shape)")
    return "Inputs: " + ", ".join(f"{name} {shape}{notes.get(name, '')}" for name, shape in result.shapes.items())
