"""Finds attention's padding masks, which libraries build as a square in dozens of nodes, and writes each in two."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from automc.runtimes._onnx_graph import Builder, OnnxGraph, Shape, operands_of
from automc.runtimes.backends._onnxruntime import open_session, session_options

HIDING = -1e4
"""A score with this much added, or less, has no weight after a softmax."""
_HEAD_AND_QUERY_AXES = np.array([1, 2])
# A window's width would be a larger constant, and would not show in a short sample.
_LARGEST_CONSTANT = 4
_SAMPLE_BATCH, _SAMPLE_LENGTH, _SAMPLES = 3, 11, 4


def simplify_masks(graph: OnnxGraph) -> None:
    """A mask is known by what it computes on samples, as its spelling changes with each release of transformers."""
    writers, readers, builder = graph.writers(), graph.readers(), Builder(graph, "mask")
    for node in graph.nodes:
        name = node.output[0]
        scores = _scores_masked_by(graph, name, readers)
        traced = _trace_back(graph, name, (scores[0], scores[3]), writers) if scores else None
        if traced is None or (fill := _padding_fill(graph, name, *traced)) is None:
            builder.nodes.append(node)
            continue
        row = builder.add("Where", traced[0], np.float32(0), fill)
        builder.write("Unsqueeze", [row, _HEAD_AND_QUERY_AXES], [name])
    graph.set_nodes(builder.nodes)


def padding_mask(graph: OnnxGraph, name: str, writers: dict[str, NodeProto]) -> tuple[str, float] | None:
    """The parts of a mask that `simplify_masks` wrote, or None for any other tensor.

    They are the booleans that mark real tokens, and what the others' scores gain.
    """
    node = writers.get(name)
    if node is None or node.op_type != "Unsqueeze" or not node.input[0].startswith("mask/"):
        return None
    real, _, fill = writers[node.input[0]].input
    return real, float(graph.constants[fill])


def _scores_masked_by(graph: OnnxGraph, name: str, readers: dict[str, list[NodeProto]]) -> Shape | None:
    """The shape of the scores, if a tensor is only added to those of attention, and cannot enlarge them."""
    shapes = []
    for node in readers[name]:
        if node.op_type != "Add" or [each.op_type for each in readers[node.output[0]]] != ["Softmax"]:
            return None
        scores, masked = graph.shape(node.input[0]), graph.shape(node.output[0])
        if node.input[1] != name or scores is None or len(scores) != 4 or scores != masked:
            return None
        shapes.append(scores)
    if name in graph.output_names or len({(shape[0], shape[3]) for shape in shapes}) != 1:
        return None
    return shapes[0]


def _trace_back(
    graph: OnnxGraph, name: str, rows: Shape, writers: dict[str, NodeProto]
) -> tuple[str, list[NodeProto]] | None:
    """The booleans of shape `rows` that a tensor is computed from, with only sizes besides, and the nodes between."""
    sources, between, pending = set(), set(), [name]
    while pending:
        each = pending.pop()
        if each in graph.constants:
            values = graph.constants[each].astype(np.float64)
            if not ((np.abs(values) <= _LARGEST_CONSTANT) | (values <= HIDING)).all():
                return None
        elif graph.shape(each) == rows and graph.types[each].tensor_type.elem_type == TensorProto.BOOL:
            sources.add(each)
        elif each not in writers:
            return None
        elif (node := writers[each]).output[0] not in between:
            between.add(node.output[0])
            if node.op_type != "Shape" or node.input[0] in writers:
                pending += operands_of(node)
    if len(sources) != 1:
        return None
    return sources.pop(), [node for node in graph.nodes if node.output[0] in between]


def _padding_fill(graph: OnnxGraph, name: str, real: str, nodes: list[NodeProto]) -> np.float32 | None:
    """What a mask holds for padding, if it holds just that and zeros, for every head and query alike."""
    slots = {slot.name: slot for slot in graph.inputs}
    lengths = {size: _SAMPLE_LENGTH for each in slots for size in graph.shape(each) or () if isinstance(size, str)}
    slots[real] = helper.make_value_info(real, graph.types[real])
    shapes = {each: graph.shape(each) or () for each in slots}
    # Such as `sequence + 1`, for which no sample can be made.
    if any(isinstance(size, str) and size not in lengths for size in shapes[real]):
        return None
    if isinstance(batch := shapes[real][0], str):
        lengths[batch] = _SAMPLE_BATCH
    feed: dict[str, NDArray[Any]] = {}
    for each, slot in slots.items():
        dtype = helper.tensor_dtype_to_np_dtype(slot.type.tensor_type.elem_type)
        feed[each] = np.zeros([lengths[size] if isinstance(size, str) else size for size in shapes[each]], dtype)
    part = OnnxGraph([], graph.constants, list(slots.values()), [ValueInfoProto(name=name)], graph.opset)
    part.set_nodes(nodes)
    session, random = open_session(part.to_bytes(), session_options(threads=1)), np.random.default_rng(0)

    fill = None
    for share in np.linspace(0.5, 1, _SAMPLES):
        feed[real] = random.random(feed[real].shape) < share
        # Some libraries unmask a text that is all padding.
        feed[real][:, 0] = True
        (mask,) = session.run(None, feed)
        fill = mask.min() if fill is None else fill
        if mask.dtype != np.float32 or fill > HIDING or (mask != np.where(feed[real], 0, fill)[:, None, None]).any():
            return None
    return fill
