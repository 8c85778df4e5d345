"""Convolutions and matrix products, in float or int8."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import NDArray

from automc.runtimes.backends._tflite._graph import NHWC, Graph, Value
from automc.runtimes.backends._tflite._moving import sliced
from automc.runtimes.backends._tflite._step import Step, Translate, unsupported
from automc.runtimes.backends._tflite._windows import image_of, padded_for_window


def _conv(graph: Graph, step: Step) -> Value:
    image, weight, groups = image_of(graph, step), step.constant(1), step.settings.get("group", 1)
    scales = _scales(step, 0, len(weight)) if step.int8_grid else None
    if step.levels and scales is not None:
        weight = step.levels.values
    else:
        image = graph.floats(image)
    image, window = padded_for_window(graph, step, image, weight.shape[2:])
    window["dilationHFactor"], window["dilationWFactor"] = step.settings.get("dilations", (1, 1))
    if groups > 1 and weight.shape[1] == 1:
        operator = "DEPTHWISE_CONV_2D"
        options = schema.DepthwiseConv2DOptionsT(**window, depthMultiplier=len(weight) // groups)
        stored = graph.file.constant(weight.transpose(1, 2, 3, 0), scales, axis=3)
    else:
        operator, options = "CONV_2D", schema.Conv2DOptionsT(**window)
        stored = graph.file.constant(weight.transpose(NHWC), scales)
    bias = _bias(graph, step.constant(2, default=0), len(weight), image, scales)
    grid = step.grid if image.grid else None
    return graph.add(operator, [image, stored, bias], image, options, shape=step.shape, grid=grid)


def _transposed_conv(graph: Graph, step: Step) -> Value:
    settings, image, weight = step.settings, graph.floats(image_of(graph, step)), step.constant(1)
    strides, before = settings.get("strides", (1, 1)), settings.get("pads", (0, 0))[:2]
    whole = (*step.shape[:2], *((np.array(image.shape[2:]) - 1) * strides + weight.shape[2:]).tolist())
    cuts = [range(start, start + size) for start, size in zip((0, 0, *before), step.shape, strict=True)]
    plain = settings.get("group", 1) == 1 and set(settings.get("dilations", [1])) == {1}
    if not plain or "output_shape" in settings or any(cut.stop > size for cut, size in zip(cuts, whole, strict=True)):
        raise unsupported(step.operator, "with groups, dilations or a widened output")
    bias = _bias(graph, step.constant(2, default=0), whole[1], image, None)
    stored = graph.file.constant(weight.transpose(1, 2, 3, 0))
    inputs: list[Value | int] = [graph.integers(image.stored(whole)), stored, image, bias]
    options = schema.TransposeConvOptionsT(schema.Padding.VALID, strideH=strides[0], strideW=strides[1])
    return sliced(graph, graph.add("TRANSPOSE_CONV", inputs, image, options, shape=whole), cuts)


def _linear(graph: Graph, step: Step) -> Value:
    """An int8 weight between float tensors is LiteRT's dynamic quantization, which also computes in int8."""
    settings, weight = step.settings, step.operands[1]
    if isinstance(weight, Value) or weight.ndim != 2 or not isinstance(step.operands[0], Value):
        return _batched_product(graph, step)
    axis, bias = 0 if settings.get("transB") else 1, np.atleast_2d(step.constant(2, default=0))
    if settings.get("transA") or settings.get("alpha", 1) != 1 or settings.get("beta", 1) != 1 or len(bias) > 1:
        raise unsupported(step.operator, "with transA, alpha, beta or a bias for each row")
    outputs = weight.shape[axis]
    source, scales = graph.laid_out(step.source, False), _scales(step, axis, outputs)
    if step.levels and scales is not None:
        weight = step.levels.values
    if scales is None or not step.int8_grid:
        source = graph.floats(source)
    inputs = [graph.file.constant(np.moveaxis(weight, axis, 0), scales), _bias(graph, bias[0], outputs, source, scales)]
    dynamic = scales is not None and not source.grid
    options = schema.FullyConnectedOptionsT(keepNumDims=True, asymmetricQuantizeInputs=dynamic)
    grid = step.grid if source.grid else None
    return graph.add("FULLY_CONNECTED", [source, *inputs], source, options, shape=step.shape, grid=grid)


def _batched_product(graph: Graph, step: Step) -> Value:
    if step.operator == "Gemm" or min(len(each.shape) for each in step.operands) < 2:
        raise unsupported(step.operator, "with a vector, or with a computed weight")
    operands = [graph.floats(graph.operand(each, False)) for each in step.operands]
    return graph.add("BATCH_MATMUL", operands, operands[0], schema.BatchMatMulOptionsT(), shape=step.shape)


def _scales(step: Step, axis: int, outputs: int) -> NDArray[np.float32] | None:
    """Each output channel's scale, if the weight is int8 in a way that LiteRT can hold."""
    fits = step.levels and (step.levels.scales.size == 1 or step.levels.axis == axis)
    return np.broadcast_to(step.levels.scales, outputs) if step.levels and fits else None


def _bias(graph: Graph, bias: Any, outputs: int, source: Value, scales: NDArray[np.float32] | None) -> int:
    values = np.broadcast_to(bias, outputs)
    if source.grid is None or scales is None:
        return graph.file.constant(values.astype(np.float32))
    steps = scales * np.float32(source.grid.scale)
    return graph.file.constant(np.round(values / steps).astype(np.int32), steps)


LAYERS: dict[str, Translate] = {"Conv": _conv, "ConvTranspose": _transposed_conv, "Gemm": _linear, "MatMul": _linear}
