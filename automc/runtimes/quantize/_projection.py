"""Finds padding of channels, with any subsampling before it, that a 1×1 convolution does faster.

In the runtime's int8 layout a pixel's channels lie together, and Pad and Slice spend more on each pixel than an int8
kernel does on multiplying a few channels by ones and zeros.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto

from automc.core import SLICE_END
from automc.runtimes._onnx_graph import OnnxGraph, attributes

_MOST_WEIGHTS = 2048


@dataclass(frozen=True)
class Projection:
    """A convolution by ones and zeros."""

    source: str
    weight: NDArray[np.int8]
    strides: list[int]


def find_projections(graph: OnnxGraph, moving: Collection[str]) -> dict[str, Projection]:
    """The paddings that can be written as projections, by the name of the padded tensor.

    `moving` names the results of the nodes that only move integers.
    """
    nodes = {node.output[0]: node for node in graph.nodes if node.output[0] in moving}
    pads = [node for node in nodes.values() if node.op_type == "Pad"]

    def settings(node: NodeProto) -> list[Any]:
        return [name in graph.constants and graph.constants[name].tolist() for name in node.input[1:]]

    found = {}
    for pad in pads:
        match settings(pad), attributes(pad).get("mode", b"constant"):
            case [[0, before, 0, 0, 0, after, 0, 0], *_], b"constant" if min(before, after) >= 0:
                source, strides = pad.input[0], [1, 1]
            case _:
                continue
        while source in nodes and nodes[source].op_type == "Slice":
            match settings(nodes[source]):
                case [[0], [end], [2 | 3 as axis], [step]] if end >= SLICE_END and step > 0:
                    strides[axis - 2] *= step
                    source = nodes[source].input[0]
                case _:
                    break
        shape = graph.shape(source) or ()
        channels = shape[1] if len(shape) == 4 and isinstance(shape[1], int) else 0
        if 0 < channels * (before + channels + after) <= _MOST_WEIGHTS:
            weight = np.eye(before + channels + after, channels, -before, np.int8)
            found[pad.output[0]] = Projection(source, weight[..., None, None], strides)
    return found
