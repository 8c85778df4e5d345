"""Pooling, and the padding of anything that slides a window. LiteRT's own padding is only none or centred."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from automc.runtimes.backends._tflite._graph import Graph, Value
from automc.runtimes.backends._tflite._moving import padded
from automc.runtimes.backends._tflite._step import Step, Translate, unsupported


def image_of(graph: Graph, step: Step) -> Value:
    if len(step.source.shape) != 4:
        raise unsupported(step.operator, "in other than two dimensions")
    if step.settings.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        raise unsupported(step.operator, "with auto_pad")
    return graph.laid_out(step.source, True)


def padded_for_window(
    graph: Graph, step: Step, image: Value, kernel: Sequence[int], fill: float = 0
) -> tuple[Value, Any]:
    """The image, padded with `fill` where LiteRT's own padding would not do, and the window's first options."""
    strides, before = np.array(step.settings.get("strides", (1, 1))), np.array(step.settings.get("pads", (0, 0))[:2])
    reach = (np.array(kernel) - 1) * step.settings.get("dilations", (1, 1)) + 1
    sides, results = np.array(image.shape[2:]), np.array(step.shape[2:])
    after = np.maximum((results - 1) * strides + reach - sides - before, 0)
    # An average that counts its padding needs real zeros.
    counted = step.settings.get("count_include_pad") and (before + after).any()
    if counted and (after > step.settings.get("pads", (0, 0, 0, 0))[2:]).any():
        raise unsupported(step.operator, "with ceil_mode")
    padding = schema.Padding.VALID
    if (results == -(-sides // strides)).all() and (before == (before + after) // 2).all() and not counted:
        padding = schema.Padding.SAME
    elif (before + after).any():
        if step.operator == "AveragePool" and not counted:
            raise unsupported(step.operator, "with uneven padding that is not counted")
        image = padded(graph, image, [(0, 0), (0, 0), *zip(before.tolist(), after.tolist(), strict=True)], fill)
    return image, {"padding": padding, "strideH": int(strides[0]), "strideW": int(strides[1])}


def _pool(graph: Graph, step: Step) -> Value:
    if set(step.settings.get("dilations", [1])) != {1} or len(step.shapes) > 1:
        raise unsupported(step.operator, "with dilations or indices")
    image = image_of(graph, step)
    height, width = step.settings["kernel_shape"]
    if step.operator == "MaxPool":
        operator, fill = "MAX_POOL_2D", 0.0 if image.rectified else float(np.finfo(np.float32).min)
    else:
        # LiteRT's int8 average cannot change the scale.
        operator, fill, image = "AVERAGE_POOL_2D", 0.0, graph.floats(image)
    image, window = padded_for_window(graph, step, image, (height, width), fill)
    options = schema.Pool2DOptionsT(**window, filterHeight=height, filterWidth=width)
    return graph.add(operator, [image], image, options, shape=step.shape)


WINDOWS: dict[str, Translate] = {"MaxPool": _pool, "AveragePool": _pool}
