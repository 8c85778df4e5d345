"""Width folding: a narrow int8 convolution reads and writes neighbouring pixels of a row as the channels of one.

ONNX Runtime's AVX-512 kernel spends more on finding each pixel's taps than on multiplying a few channels. It keeps a
pixel's channels together, so folding moves no data, and the transposes that the file spells it with cancel at load.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import ceil

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from automc.runtimes._onnx_graph import Builder, OnnxGraph, attributes

_READ_TOGETHER, _WRITTEN_TOGETHER = (1, 2, 4), (1, 2, 4, 8)
# The kernel multiplies 4 inputs into 16 outputs with one instruction, and works on 64 outputs at a time.
_INPUTS, _OUTPUTS, _BLOCK = 4, 16, 64
# Fitted to 45 layers in all their forms, on an EPYC Zen 5. A product took 0.18, and takes longer on narrower cores.
_TAP_NS, _ROW_NS, _BLOCK_NS, _PRODUCT_NS = 0.8, 1.7, 3.0, 0.22
_RESHAPES_NS = 700
# With too few outputs for that kernel, the runtime copies the windows out and multiplies matrices.
_FALLBACK_SLOWDOWN = 2


@dataclass(frozen=True)
class Folding:
    """A convolution's folded form."""

    read: int
    """How many pixels of the input are taken as one."""
    written: int
    input_width: int
    output_width: int
    taps: NDArray[np.int64]
    """For each written pixel, read pixel and folded column, the kernel's own column; its width stands for zeros."""
    strides: list[int]
    pads: list[int]


def find_foldings(graph: OnnxGraph, layers: Collection[str]) -> dict[str, Folding]:
    """The convolutions that run faster folded, by their nodes' names. `layers` names the int8 layers' results."""
    found = {}
    for node in graph.nodes:
        settings = attributes(node)
        if node.op_type != "Conv" or node.output[0] not in layers or settings.get("group", 1) != 1:
            continue
        if settings.get("auto_pad", b"NOTSET") != b"NOTSET" or set(settings.get("dilations", [1])) != {1}:
            continue
        match graph.shape(node.input[0]):
            case _, _, int(height), int(width):
                weight = graph.constants[node.input[1]].shape
                folding = _fastest(
                    weight, height, width, settings.get("strides", [1, 1]), settings.get("pads", [0] * 4)
                )
                if folding:
                    found[node.name] = folding
    return found


def _fastest(weight: tuple[int, ...], height: int, width: int, strides: list[int], pads: list[int]) -> Folding | None:
    outputs, inputs, rows, columns = weight
    output_height = (height + pads[0] + pads[2] - rows) // strides[0] + 1
    output_width = (width + pads[1] + pads[3] - columns) // strides[1] + 1
    pixels = output_height * output_width
    best, least = None, pixels * _pixel_ns(inputs, outputs, rows, columns)
    if outputs < _OUTPUTS:
        least *= _FALLBACK_SLOWDOWN
    for folding in _foldings(columns, width, output_width, strides, pads):
        read, written = folding.read * inputs, folding.written * outputs
        if read % _INPUTS or written % _INPUTS or written < _OUTPUTS:
            continue
        ns = pixels / folding.written * _pixel_ns(read, written, rows, folding.taps.shape[-1]) + _RESHAPES_NS
        if ns < least:
            best, least = folding, ns
    return best


def _foldings(columns: int, width: int, output_width: int, strides: list[int], pads: list[int]) -> Iterator[Folding]:
    """Every form that divides the rows evenly."""
    for read, written in product(_READ_TOGETHER, _WRITTEN_TOGETHER):
        stride, uneven = divmod(strides[1] * written, read)
        if uneven or width % read or output_width % written:
            continue
        left = ceil(pads[1] / read)
        starts = strides[1] * np.arange(written) + left * read - pads[1]
        folded_columns = ceil((starts[-1] + columns) / read)
        taps = np.arange(folded_columns * read).reshape(-1, read).T - starts[:, None, None]
        taps[(taps < 0) | (taps >= columns)] = columns
        right = max((output_width // written - 1) * stride + folded_columns - left - width // read, 0)
        yield Folding(read, written, width, output_width, taps, [strides[0], stride], [pads[0], left, pads[2], right])


def _pixel_ns(inputs: int, outputs: int, rows: int, columns: int) -> float:
    """The kernel's time for one pixel of its output."""
    products = ceil(inputs / _INPUTS) * ceil(outputs / _OUTPUTS)
    return rows * (_ROW_NS + columns * (_TAP_NS + products * _PRODUCT_NS)) + ceil(outputs / _BLOCK) * _BLOCK_NS


def fold_widths(graph: OnnxGraph, foldings: Mapping[str, Folding]) -> None:
    """Rewrites these convolutions of a quantized graph. Their weights are stored unfolded, and expanded at load."""
    builder, writers = Builder(graph, "width"), graph.writers()
    for node in graph.nodes:
        layer = writers.get(node.input[0]) if node.op_type == "QuantizeLinear" else None
        if layer and layer.name in foldings:
            _write_folded(builder, foldings[layer.name], [writers[name] for name in layer.input], node)
        else:
            builder.nodes.append(node)
    graph.set_nodes(builder.nodes)


def _write_folded(builder: Builder, folding: Folding, operands: list[NodeProto], result: NodeProto) -> None:
    """`operands` dequantize the layer's input, weight and any bias, and `result` quantizes its output."""
    add, (source, weight, *biases) = builder.add, operands
    outputs, inputs, rows, _ = builder.graph.constants[weight.input[0]].shape

    def regrouped(images: str, width: int, channels: int) -> str:
        rows_of_pixels = add("Transpose", images, perm=[0, 2, 3, 1])
        return add("Transpose", add("Reshape", rows_of_pixels, np.array([0, 0, width, channels])), perm=[0, 3, 1, 2])

    def repeated(vectors: list[str]) -> list[str]:
        return [add("Tile", name, np.array([folding.written])) for name in vectors]

    images = source.input[0]
    if folding.read > 1:
        images = regrouped(images, folding.input_width // folding.read, folding.read * inputs)
    codes = add("Gather", add("Pad", weight.input[0], np.array([0] * 7 + [1])), folding.taps, axis=3)
    shape = np.array([folding.written * outputs, folding.read * inputs, rows, folding.taps.shape[-1]])
    codes = add("Reshape", add("Transpose", codes, perm=[3, 0, 4, 1, 2, 5]), shape)
    floats = add(
        "Conv",
        add("DequantizeLinear", images, *source.input[1:]),
        add("DequantizeLinear", codes, *repeated(weight.input[1:]), axis=0),
        *(add("DequantizeLinear", *repeated(bias.input), axis=0) for bias in biases),
        strides=folding.strides,
        pads=folding.pads,
    )
    integers = add("QuantizeLinear", floats, *result.input[1:])
    if folding.written > 1:
        regrouped(integers, folding.output_width, outputs)
    builder.nodes[-1].output[0] = result.output[0]
