"""Operators that look along axes: reductions, normalisations and resizing."""

from collections.abc import Iterable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from automc.runtimes.backends._tflite._arithmetic import combined
from automc.runtimes.backends._tflite._graph import Graph, Grid, Value
from automc.runtimes.backends._tflite._step import Step, Translate, unsupported
from automc.runtimes.backends._tflite._windows import image_of

_REDUCTIONS = {"ReduceMean": "MEAN", "ReduceSum": "SUM", "ReduceMax": "REDUCE_MAX"}


def _reduced(graph: Graph, operator: str, value: Value, axes: Iterable[int], grid: Grid | None = None) -> Value:
    """The axes stay, with a length of one."""
    value, axes = value if grid else graph.floats(value), {axis % len(value.shape) for axis in axes}
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(value.shape))
    inputs: list[Value | int] = [value, graph.integers(sorted(map(value.axis, axes)))]
    return graph.add(operator, inputs, value, schema.ReducerOptionsT(keepDims=True), shape=shape, grid=grid)


def _reduce(graph: Graph, step: Step) -> Value:
    axes = step.constant(1, "axes", range(len(step.source.shape)))
    return graph.reshaped(_reduced(graph, _REDUCTIONS[step.operator], step.source, axes), step.shape)


def _global_average(graph: Graph, step: Step) -> Value:
    return _reduced(graph, "MEAN", step.source, range(2, len(step.shape)), step.int8_grid)


def _softmax(graph: Graph, step: Step) -> Value:
    source, axis = graph.floats(step.source), step.settings.get("axis", -1)
    if source.axis(axis) == len(source.shape) - 1:
        return graph.add("SOFTMAX", [source], source, schema.SoftmaxOptionsT(beta=1.0))
    shifted = combined(graph, "SUB", source, _reduced(graph, "REDUCE_MAX", source, [axis]))
    powers = graph.add("EXP", [shifted], shifted)
    return combined(graph, "DIV", powers, _reduced(graph, "SUM", powers, [axis]))


def _batch_normalisation(graph: Graph, step: Step) -> Value:
    gain, shift, mean, variance = (step.constant(at).reshape(-1, *[1] * len(step.shape[2:])) for at in range(1, 5))
    factor = gain / np.sqrt(variance + step.settings.get("epsilon", 1e-5))
    return combined(graph, "ADD", combined(graph, "MUL", step.source, factor), shift - mean * factor)


def _layer_normalisation(graph: Graph, step: Step) -> Value:
    axes = range(len(step.shape))[step.settings.get("axis", -1) :]
    centred = combined(graph, "SUB", step.source, _reduced(graph, "MEAN", step.source, axes))
    variance = _reduced(graph, "MEAN", combined(graph, "MUL", centred, centred), axes)
    variance = combined(graph, "ADD", variance, step.settings.get("epsilon", 1e-5))
    normal = combined(graph, "MUL", centred, graph.add("RSQRT", [variance], variance))
    return combined(graph, "ADD", combined(graph, "MUL", normal, step.constant(1)), step.constant(2, default=0))


def _resize(graph: Graph, step: Step) -> Value:
    image, settings = image_of(graph, step), step.settings
    if step.shape[:2] != image.shape[:2] or settings.get("antialias"):
        raise unsupported(step.operator, "of channels, or with antialiasing")
    centres = settings.get("coordinate_transformation_mode", b"half_pixel")
    match settings.get("mode", b"nearest"), centres, settings.get("nearest_mode"):
        case b"nearest", b"asymmetric", b"floor":
            operator, options = "RESIZE_NEAREST_NEIGHBOR", schema.ResizeNearestNeighborOptionsT()
        case b"linear", b"half_pixel" | b"pytorch_half_pixel" | b"align_corners", _:
            image, corners = graph.floats(image), centres == b"align_corners"
            operator, options = "RESIZE_BILINEAR", schema.ResizeBilinearOptionsT(corners, halfPixelCenters=not corners)
        case _:
            raise unsupported(step.operator, "other than PyTorch's nearest and bilinear")
    scales = step.constant(2, default=np.empty(0))
    if scales.size and not np.allclose(scales[-2:] * image.shape[2:], step.shape[2:]):
        raise unsupported(step.operator, "by a factor that gives no whole size")
    return graph.add(operator, [image, graph.integers(step.shape[2:])], image, options, shape=step.shape)


STATISTICS: dict[str, Translate] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "BatchNormalization": _batch_normalisation,
    "GlobalAveragePool": _global_average,
    "LayerNormalization": _layer_normalisation,
    "Resize": _resize,
    "Softmax": _softmax,
}
