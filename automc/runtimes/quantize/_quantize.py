"""Makes a quantized graph from a float one and its calibration."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from automc.core import Calibration, Int8Format
from automc.runtimes._layers import marked_layer
from automc.runtimes._onnx_graph import Builder, OnnxGraph
from automc.runtimes.export._tuning import tuned
from automc.runtimes.quantize._formats import QuantizedWeight
from automc.runtimes.quantize._fusion import fuse_convolutions
from automc.runtimes.quantize._lowering import lowered
from automc.runtimes.quantize._packing import Packer, shared_range
from automc.runtimes.quantize._plan import GATES, plan_int8
from automc.runtimes.quantize._projection import find_projections
from automc.runtimes.quantize._stored import store_in_int8
from automc.runtimes.quantize._width_folding import find_foldings, fold_widths
from automc.runtimes.quantize._writer import Writer

_USUAL = Int8Format()
# In a model with more, scales are too small a part of the file to be worth any error.
_MOST_WEIGHTS_IN_A_SMALL_FILE = 1_000_000


def quantize_graph(
    graph: OnnxGraph,
    layers: Collection[str],
    calibration: Calibration,
    int8: Int8Format = _USUAL,
    packed: Mapping[str, QuantizedWeight] | None = None,
    four_bit_tables: Collection[str] = (),
) -> OnnxGraph:
    """A new graph in which `layers`, and what lies between them, run in int8.

    `packed` holds the weights of the low-bit and sparse layers.
    """
    packed, stored = packed or {}, calibration.ranges
    renamed = {name: stored[former] for name, former in graph.former_names.items() if former in stored}
    calibration = replace(calibration, ranges=renamed | stored)
    graph = lowered(graph, set(layers) - packed.keys(), int8)
    plan, unpacking = plan_int8(graph, layers, int8, calibration.ranges), Builder(graph, "packed")
    weights = sum(array.size for array in graph.constants.values())
    packer = Packer(unpacking, is_small=bool(packed) and weights <= _MOST_WEIGHTS_IN_A_SMALL_FILE)
    if packer.is_small:
        calibration = _with_shared_ranges(graph, calibration)
    # Either would enlarge a file that is meant to be small.
    projections = {} if packed else find_projections(graph, plan.moving)
    foldings = find_foldings(graph, plan.layers) if int8.width_folding and not packed else {}
    writer = Writer(graph, plan, calibration, int8, packer if packed else None, foldings)
    for node in graph.nodes:
        quantized = packed.get(marked_layer(node) or "")
        if not quantized and node.output[0] not in plan.layers and node.output[0] not in plan.sequences:
            store_in_int8(writer, node, layers, int8, four_bit_tables)
        writer.convert(node, quantized, projections.get(node.output[0]))
    packer.finish()
    graph.set_nodes(unpacking.nodes + writer.nodes)
    if foldings:
        fold_widths(graph, foldings)
    if packed:
        fuse_convolutions(graph)
    return tuned(graph, int8)


def _with_shared_ranges(graph: OnnxGraph, calibration: Calibration) -> Calibration:
    """Ranges widened a little, so that many activations share one scale in the file."""
    # A range may stand for a clamp, and a gate's drift was measured on the range that it has.
    if any(node.op_type in ("Clip", *GATES) for node in graph.nodes):
        return calibration
    # An input may be an 8-bit image, which its own range holds exactly.
    inner = calibration.ranges.keys() - {slot.name for slot in graph.inputs}
    shared = {name: shared_range(*calibration.ranges[name]) for name in inner}
    return replace(calibration, ranges=calibration.ranges | shared)
