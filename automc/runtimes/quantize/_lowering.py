"""Spells transposed convolutions and hard swish in the operators that runtimes have int8 kernels for."""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto

from automc.core import OPSET, SLICE_END, Int8Format
from automc.runtimes._layers import is_affine, marked_layer
from automc.runtimes._onnx_graph import Builder, OnnxGraph, attributes
from automc.runtimes.quantize._attention import fuse_attention
from automc.runtimes.quantize._one_token import skip_unread_tokens


def is_subpixel(graph: OnnxGraph, node: NodeProto) -> bool:
    """Whether a node is a transposed convolution that can be spelled as a sub-pixel one."""
    if node.op_type != "ConvTranspose" or not is_affine(graph, node) or graph.rank(node.input[1]) != 4:
        return False
    settings = attributes(node)
    is_plain = settings.get("auto_pad", b"NOTSET") == b"NOTSET" and "output_shape" not in settings
    return is_plain and len(set(settings.get("strides", [1]))) == 1 and set(settings.get("dilations", [1])) == {1}


def lowered(graph: OnnxGraph, layers: Collection[str], int8: Int8Format) -> OnnxGraph:
    """A copy, which is rewritten wherever one of `layers` needs it."""
    graph = graph.copy()
    if layers:
        # Older runtimes have no CPU kernel for it.
        if int8.tuned and graph.opset >= OPSET:
            fuse_attention(graph)
        skip_unread_tokens(graph)
    builder, readers, writers = Builder(graph, "lowered"), graph.readers(), graph.writers()
    for node in graph.nodes:
        name = node.output[0]
        if marked_layer(node) in layers and is_subpixel(graph, node):
            # A ReLU goes first, where the convolution's range makes it needless.
            rectified = [reader.op_type for reader in readers[name]] == ["Relu"] and name not in graph.output_names
            if rectified:
                readers[name][0].op_type = "Identity"
            _write_subpixel(builder, node, rectified)
        elif (
            node.op_type == "HardSwish" and node.input[0] in writers and marked_layer(writers[node.input[0]]) in layers
        ):
            gate = builder.add("HardSigmoid", node.input[0], alpha=1 / 6, beta=0.5)
            builder.write("Mul", [node.input[0], gate], [name])
        else:
            builder.nodes.append(node)
    graph.set_nodes(builder.nodes)
    return graph


def _write_subpixel(builder: Builder, node: NodeProto, rectified: bool) -> None:
    """As in Shi et al. (2016), each place in a stride × stride cell of the output has channels of its own."""
    settings, constants = attributes(node), builder.graph.constants
    stride, weight = settings.get("strides", [1])[0], constants[node.input[1]]
    (inputs, outputs), kernel = weight.shape[:2], np.array(weight.shape[2:])
    taps = -(-kernel // stride)
    spare = taps * stride - kernel
    weight = np.pad(weight, [(0, 0), (0, 0), (0, spare[0]), (0, spare[1])])
    weight = weight.reshape(inputs, outputs, taps[0], stride, taps[1], stride)[:, :, ::-1, :, ::-1]
    weight = weight.transpose(3, 5, 1, 0, 2, 4).reshape(-1, inputs, *taps)
    biases = [np.tile(constants[name], stride**2) for name in node.input[2:] if name]

    starts, ends = np.reshape(settings.get("pads", [0] * 4), (2, 2))
    excess = spare + ends - settings.get("output_padding", 0)
    more_cells = -(-np.maximum(-excess, 0) // stride)
    excess += more_cells * stride
    pads = np.concatenate([taps - 1, taps - 1 + more_cells]).tolist()
    result = builder.add("Conv", node.input[0], weight, *biases, pads=pads)
    builder.nodes[-1].name = node.name
    if rectified:
        result = builder.add("Relu", result)
    if stride > 1:
        result = builder.add("DepthToSpace", result, blocksize=stride)
    if starts.any() or excess.any():
        result = builder.add("Slice", result, starts, np.where(excess, -excess, SLICE_END), np.array([2, 3]))
    builder.nodes[-1].output[0] = node.output[0]
