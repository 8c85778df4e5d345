"""int8 for weights that no ordinary int8 kernel reads: embedding tables, recurrent layers and odd products."""

from collections.abc import Collection

import numpy as np
from onnx import NodeProto, TensorProto

from automc.core import Int8Format
from automc.runtimes._layers import marked_layer, output_axis, weight_operands
from automc.runtimes._onnx_graph import CONTRIB_DOMAIN, Builder, attributes
from automc.runtimes.quantize._formats import FULL_RANGE
from automc.runtimes.quantize._tables import store_table
from automc.runtimes.quantize._weights import row_codes, row_scales

_LSTM_INPUTS = 8


def has_lstm_kernel(node: NodeProto, int8: Int8Format) -> bool:
    return node.op_type == "LSTM" and int8.lstm_kernel and not attributes(node).get("layout")


def store_in_int8(
    builder: Builder, node: NodeProto, layers: Collection[str], int8: Int8Format, four_bit_tables: Collection[str]
) -> None:
    """Changes a node if it is one of `layers`, and those in its loops, as an embedding bag's look-up is.

    The nodes that it then needs are added to `builder`, and it is for the caller to add the node itself.
    """
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        outer, builder.nodes = builder.nodes, []
        for inner in body.node:
            store_in_int8(builder, inner, layers, int8, four_bit_tables)
            builder.nodes.append(NodeProto.FromString(inner.SerializeToString()))
        del body.node[:]
        body.node.extend(builder.nodes)
        builder.nodes = outer
    if marked_layer(node) not in layers:
        return
    if node.op_type == "Gather":
        # A tied table has the very codes of its output layer, so that they are stored once.
        levels = int8.weight_levels if marked_layer(node) in builder.graph.tied else FULL_RANGE
        store_table(builder, node, levels, marked_layer(node) in four_bit_tables, gathers_int8=not int8.is_symmetric)
    elif has_lstm_kernel(node, int8):
        _use_lstm_kernel(builder, node, int8.weight_levels)
    else:
        for place in weight_operands(builder.graph, node):
            node.input[place] = _restored_at_load(builder, node, place)


def _use_lstm_kernel(builder: Builder, node: NodeProto, levels: int) -> None:
    node.input.extend([""] * (_LSTM_INPUTS - len(node.input)))
    for place in (1, 2):
        weight = builder.graph.constants[node.input[place]]
        scales = row_scales(weight, levels)
        node.input[place] = builder.constant(row_codes(weight, scales).transpose(0, 2, 1))
        node.input.extend([builder.constant(scales), builder.constant(np.zeros(scales.shape, np.int8))])
    node.op_type, node.domain = "DynamicQuantizeLSTM", CONTRIB_DOMAIN
    kept = [attribute for attribute in node.attribute if attribute.name != "layout"]
    del node.attribute[:]
    node.attribute.extend(kept)


def _restored_at_load(builder: Builder, node: NodeProto, place: int) -> str:
    """A runtime folds Cast and Mul when it loads a file, but would run DequantizeLinear each time."""
    weight = builder.graph.constants[node.input[place]]
    axis = output_axis(builder.graph, node)
    rows = np.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)
    scales = np.moveaxis(row_scales(rows, FULL_RANGE).reshape(-1, *[1] * (weight.ndim - 1)), 0, axis)
    codes = np.rint(weight / scales).astype(np.int8)
    return builder.add("Mul", builder.add("Cast", codes, to=TensorProto.FLOAT), scales)
