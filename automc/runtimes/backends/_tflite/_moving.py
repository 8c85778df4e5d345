"""Operators that only move values, and so keep a tensor's number format."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from automc.runtimes.backends._tflite._graph import Graph, Value, as_int8
from automc.runtimes.backends._tflite._step import Step, Translate, unsupported


def padded(graph: Graph, value: Value, margins: Sequence[Sequence[int]], fill: float = 0) -> Value:
    shape = tuple(size + sum(margin) for size, margin in zip(value.shape, margins, strict=True))
    inputs: list[Value | int] = [value, graph.integers(value.stored(margins))]
    if not fill:
        return graph.add("PAD", inputs, value, shape=shape)
    filler = graph.on_grid(graph.operand(np.array([_within(value, fill)]), False), value.grid)
    return graph.add("PADV2", [*inputs, filler], value, shape=shape)


def _within(value: Value, fill: float) -> float:
    return max(fill, (np.iinfo(np.int8).min - value.grid.zero_point) * value.grid.scale) if value.grid else fill


def sliced(graph: Graph, value: Value, cuts: Sequence[range]) -> Value:
    shape, cuts = tuple(map(len, cuts)), value.stored(cuts)
    if any(cut.step < 0 or not cut for cut in cuts):
        raise unsupported("Slice", "that runs backwards or is empty")
    if shape == value.shape:
        return value
    starts = graph.integers([cut.start for cut in cuts])
    if all(cut.step == 1 for cut in cuts):
        return graph.add("SLICE", [value, starts, graph.integers(value.stored(shape))], value, shape=shape)
    if value.channels_last and all(cuts[at] == range(value.stored(value.shape)[at]) for at in (0, 3)):
        return _subsampled(graph, value, shape, *cuts[1:3])
    inputs = [starts, graph.integers([cut.stop for cut in cuts]), graph.integers([cut.step for cut in cuts])]
    return graph.add("STRIDED_SLICE", [value, *inputs], value, schema.StridedSliceOptionsT(), shape=shape)


def _subsampled(graph: Graph, image: Value, shape: tuple[int, ...], rows: range, columns: range) -> Value:
    """XNNPACK has no slice with steps, but a 1×1 convolution of each channel by one does the same."""
    image = sliced(graph, image, [*map(range, shape[:2]), *(range(cut.start, cut.stop) for cut in (rows, columns))])
    ones = np.ones(shape[1], np.float32)
    if image.grid:
        weight = graph.file.constant(ones.astype(np.int8)[None, None, None], ones, axis=3)
        bias = graph.file.constant(np.zeros(len(ones), np.int32), ones * image.grid.scale)
    else:
        weight = graph.file.constant(ones[None, None, None])
        bias = graph.file.constant(np.zeros_like(ones))
    options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, columns.step, rows.step, depthMultiplier=1)
    return graph.add("DEPTHWISE_CONV_2D", [image, weight, bias], image, options, shape=shape)


def _pad(graph: Graph, step: Step) -> Value:
    source, rank, fill = step.source, len(step.shape), step.constant(2, "value", np.float32(0))
    margins = np.zeros((rank, 2), int)
    margins[step.constant(3, default=slice(None))] = np.reshape(step.constant(1, "pads"), (2, -1)).T
    if step.settings.get("mode", b"constant") != b"constant" or margins.min() < 0:
        raise unsupported(step.operator, "that reflects, repeats or crops")
    if source.grid and np.asarray(fill).dtype.kind in "ui":
        # A quantized tensor is padded with its zero point.
        fill = (as_int8(fill) - source.grid.zero_point) * source.grid.scale
    elif fill:
        source = graph.floats(source)
    return padded(graph, source, margins.tolist(), float(fill))


def _slice(graph: Graph, step: Step) -> Value:
    cuts, starts = [range(size) for size in step.source.shape], step.constant(1, "starts")
    axes, steps = step.constant(3, "axes", range(len(starts))), step.constant(4, default=[1] * len(starts))
    for axis, *bounds in zip(axes, starts, step.constant(2, "ends"), steps, strict=True):
        cuts[axis] = range(*slice(*map(int, bounds)).indices(len(cuts[axis])))
    return sliced(graph, step.source, cuts)


def _split(graph: Graph, step: Step) -> list[Value]:
    axis, parts = step.settings.get("axis", 0), []
    for shape, end in zip(step.shapes, accumulate(shape[axis] for shape in step.shapes), strict=True):
        cuts = [range(size) for size in shape]
        cuts[axis] = range(end - shape[axis], end)
        parts.append(sliced(graph, step.source, cuts))
    return parts


def _gather(graph: Graph, step: Step) -> Value:
    source, axis = step.source, step.settings.get("axis", 0)
    indices, shape = step.constant(1).ravel() % source.shape[axis], list(source.shape)
    shape[axis] = len(indices)
    options = schema.GatherOptionsT(source.axis(axis))
    gathered = graph.add("GATHER", [source, graph.integers(indices)], source, options, shape=tuple(shape))
    return graph.reshaped(gathered, step.shape)


def _transpose(graph: Graph, step: Step) -> Value:
    source = step.source
    order = [source.axis(axis) for axis in step.settings.get("perm", range(len(step.shape))[::-1])]
    if order == sorted(order):
        return Value(source.index, step.shape, grid=source.grid)
    return graph.add("TRANSPOSE", [source, graph.integers(order)], source, shape=step.shape, channels_last=False)


def _depth_to_space(graph: Graph, step: Step) -> Value:
    if step.settings.get("mode", b"DCR") != b"DCR":
        raise unsupported(step.operator, "in the order of PixelShuffle")
    image = graph.laid_out(step.source, True)
    options = schema.DepthToSpaceOptionsT(step.settings["blocksize"])
    return graph.add("DEPTH_TO_SPACE", [image], image, options, shape=step.shape)


def _reshape(graph: Graph, step: Step) -> Value:
    return graph.reshaped(step.source, step.shape)


MOVING: dict[str, Translate] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"), _reshape),
    "DepthToSpace": _depth_to_space,
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
