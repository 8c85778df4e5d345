"""`automc inspect`, in the terminal."""

from collections.abc import Iterable

from rich.console import Console
from rich.table import Column, Table

from automc.core import Inspection, LayerFacts
from automc.tracking import _wording as wording

_PIPED_WIDTH = 1000


def print_inspection(inspection: Inspection) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    figures = (Column(name, justify="right", no_wrap=True) for name in ("Channels", "MACs", "Weights", "Float", "int8"))
    table = Table(Column("Layer", overflow="fold"), *figures, "Pruning", box=None)
    for layer in inspection.layers:
        costs = wording.count(layer.macs), wording.count(layer.params)
        times = (f"{time:.3f} ms" for time in (layer.latency_ms, layer.int8_latency_ms))
        table.add_row(*map(wording.printable, (layer.name, str(layer.outputs), *costs, *times, _pruning(layer))))
    console.print(table, "")

    baseline, layers = inspection.baseline, inspection.layers
    lines = [
        f"The model: {inspection.metric} {baseline.score:.2f}, {wording.latency(baseline.latency_ms)}, "
        f"{wording.count(baseline.macs)} MACs, {wording.count(baseline.params)} parameters, "
        f"{wording.size(baseline.size_bytes)}. Timed on {inspection.hardware}; each layer by itself.",
        f"Weight bits: {_listed(each for layer in layers for each in layer.bits)}",
        f"Activation bits: {_listed(each for layer in layers for each in layer.activation_bits)}",
        f"Sparsities: {_listed(each for layer in layers for each in layer.sparsities)}",
        *(f"Left out, {choice}: {reason}." for choice, reason in inspection.left_out.items()),
        *(f"Warning: {warning}" for warning in inspection.warnings),
    ]
    console.print(wording.printable("\n".join(lines)), soft_wrap=True)


def _pruning(layer: LayerFacts) -> str:
    if layer.left_whole:
        channels = f"stays whole: {layer.left_whole}"
    else:
        channels = f"to {_listed(layer.widths)}" if layer.group == layer.name else f"with {layer.group}"
    return channels + (f"; removable with {layer.block}" if layer.block else "")


def _listed(values: Iterable[float]) -> str:
    return ", ".join(f"{value:g}" for value in sorted(set(values)))
