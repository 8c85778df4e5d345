"""Rewrites an exported graph into the plain form that quantization expects."""

import tempfile
from pathlib import Path

import onnx
import onnxruntime as ort
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from automc.runtimes._onnx_graph import attributes, replace_nodes
from automc.runtimes.backends._onnxruntime import open_session, session_options


def tidied(model: ModelProto) -> ModelProto:
    _drop_added_zeros(model.graph)
    model = _fold(model)
    _pool_instead_of_reducing(model)
    return model


def _drop_added_zeros(graph: GraphProto) -> None:
    """Removes what is left of a removed block: `x + zeros_like(x)`."""
    zeros_like: dict[str, str] = {}
    shape_of = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "Shape" and not node.attribute}
    for node in graph.node:
        if node.op_type == "ConstantOfShape" and node.input[0] in shape_of:
            if not numpy_helper.to_array(attributes(node)["value"]).any():
                zeros_like[node.output[0]] = shape_of[node.input[0]]
        elif node.op_type == "Add" and (zeros := set(node.input) & zeros_like.keys()) and len(zeros) == 1:
            node.CopyFrom(helper.make_node("Identity", [name for name in node.input if name not in zeros], node.output))
    replace_nodes(graph, list(graph.node))


def _fold(model: ModelProto) -> ModelProto:
    """ONNX Runtime's basic level writes only standard operators."""
    options = session_options(threads=1)
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        # These make new nodes, which would lack a layer's mark, or hide that it runs over a sequence.
        fusions = ["MatMul_BatchNormalization_Fusion", "MatMulAddFusion"]
        open_session(model.SerializeToString(), options, disabled_optimizers=fusions)
        folded = onnx.load(options.optimized_model_filepath)
    del folded.opset_import[:]
    folded.opset_import.extend(model.opset_import)
    return folded


def _pool_instead_of_reducing(model: ModelProto) -> None:
    """A mean over an image has no int8 kernel, but the same thing spelled as pooling does."""
    graph = model.graph
    if not any(node.op_type == "ReduceMean" for node in graph.node):
        return
    shapes = onnx.shape_inference.infer_shapes(model).graph.value_info
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in shapes}
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def axes_of(node: NodeProto) -> list[int]:
        """They are an attribute before opset 18."""
        given = constants.get(node.input[-1])
        return sorted(
            axis % 4 for axis in (numpy_helper.to_array(given) if given else attributes(node).get("axes", ()))
        )

    nodes = []
    for node in graph.node:
        if node.op_type == "ReduceMean" and ranks.get(node.input[0]) == 4 and axes_of(node) == [2, 3]:
            pooled = f"{node.output[0]}/pooled"
            nodes.append(helper.make_node("GlobalAveragePool", node.input[:1], [pooled]))
            shaping = "Identity" if attributes(node).get("keepdims", 1) else "Flatten"
            nodes.append(helper.make_node(shaping, [pooled], node.output))
        else:
            nodes.append(node)
    replace_nodes(graph, nodes)
