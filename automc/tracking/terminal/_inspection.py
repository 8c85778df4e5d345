"""`automc inspect`, in the terminal."""

import sys
from collections.abc import Iterable

from rich.table import Column, Table

from automc.core import Inspection, LayerFacts
from automc.tracking import _wording as wording
from automc.tracking.terminal._result import open_console, print_line

_PIPED_WIDTH = 1000


def print_inspection(inspection: Inspection) -> None:
    console = open_console(sys.stdout)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    has_types = any(layer.types for layer in inspection.layers)
    formats = ("F16", "Q8_0") if has_types else ("Float", "int8")
    figures = (Column(name, justify="right", no_wrap=True) for name in ("Channels", "MACs", "Weights", *formats))
    table = Table(Column("Layer", overflow="fold"), *figures, "Types" if has_types else "Pruning", box=None)
    for layer in inspection.layers:
        costs = wording.count(layer.macs), wording.count(layer.params)
        times = (f"{time:.3f} ms" for time in (layer.latency_ms, layer.int8_latency_ms))
        table.add_row(*map(wording.printable, (layer.name, str(layer.outputs), *costs, *times, _pruning(layer))))
    for other in inspection.other_layers:
        # These are not timed by themselves.
        pruning = f"stays whole: {other.left_whole}"
        cells = (
            f"{other.name} ({other.kind})",
            str(other.outputs),
            "–",
            wording.count(other.params),
            "–",
            "–",
            pruning,
        )
        table.add_row(*map(wording.printable, cells))
    console.print(table, "")

    baseline, layers = inspection.baseline, inspection.layers
    bits = [each for layer in layers for each in layer.bits]
    bits += [each for other in inspection.other_layers for each in other.bits]
    left_float = wording.by_reason(inspection.left_float)
    lines = [
        f"The model: {inspection.metric} {baseline.score:.2f}, {wording.latency(baseline.latency_ms)}, "
        f"{wording.count(baseline.macs)} MACs, {wording.count(baseline.params)} parameters, "
        f"{wording.size(baseline.size_bytes)}. Timed on {inspection.hardware}; each layer by itself.",
        f"Weight bits: {_listed(bits)}",
        f"Activation bits: {_listed(each for layer in layers for each in layer.activation_bits)}",
        f"Sparsities: {_listed(each for layer in layers for each in layer.sparsities)}",
        *(f"Stays float: {', '.join(names)} ({reason})" for reason, names in left_float.items()),
        *(f"Left out, {choice}: {reason}." for choice, reason in inspection.left_out.items()),
        *(f"Warning: {warning}" for warning in inspection.warnings),
    ]
    print_line(console, "\n".join(lines))


def _pruning(layer: LayerFacts) -> str:
    if layer.types:
        channels = ", ".join(layer.types)
    elif layer.left_whole:
        channels = f"stays whole: {layer.left_whole}"
    elif layer.group == layer.name:
        channels = f"to {_listed(layer.widths)}"
    else:
        channels = f"with {layer.group}"
    if layer.low_rank:
        channels += "; low-rank factors"
    return channels + (f"; removable with {layer.block}" if layer.block else "")


def _listed(values: Iterable[float]) -> str:
    return ", ".join(f"{value:g}" for value in sorted(set(values)))
