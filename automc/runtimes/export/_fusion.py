"""Merges into each layer the padding before it and the normalisation after it, so that int8 runs layer to layer."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, helper

from automc.runtimes._layers import bias_of, is_affine, marked_layer, output_axis, weight_of
from automc.runtimes._onnx_graph import Builder, OnnxGraph, attributes


def fuse_layers(graph: OnnxGraph) -> None:
    fuser = _Fuser(graph)
    for node in graph.nodes:
        if node.output[0] in fuser.absorbed:
            continue
        if node.op_type == "ReduceMean" and fuser.pool(node):
            continue
        if node.op_type == "Conv":
            fuser.absorb_padding(node)
        if is_affine(graph, node) and (node.op_type != "MatMul" or graph.rank(node.input[0]) == 2):
            fuser.absorb_scaling(node)
        fuser.nodes.append(node)
    graph.set_nodes(fuser.nodes)


class _Fuser(Builder):
    """Rewrites one node at a time."""

    def __init__(self, graph: OnnxGraph) -> None:
        super().__init__(graph, "fused")
        self._writers, self._readers = graph.writers(), graph.readers()
        self.absorbed: set[str] = set()
        """The results of the nodes that have become part of an earlier one."""

    def pool(self, node: NodeProto) -> bool:
        """A mean over an image has no int8 kernel, but the same thing spelled as pooling does."""
        settings = attributes(node)
        # The axes are an attribute before opset 18.
        axes = self.graph.constants.get(node.input[-1], settings.get("axes", ()))
        if self.graph.rank(node.input[0]) != 4 or sorted(axis % 4 for axis in axes) != [2, 3]:
            return False
        if settings.get("keepdims", 1):
            self.write("GlobalAveragePool", node.input[:1], node.output)
            self.graph.former_names[node.output[0]] = f"{node.output[0]}/pooled"
        else:
            self.write("GlobalAveragePool", node.input[:1], [pooled := f"{node.output[0]}/pooled"])
            self.write("Flatten", [pooled], node.output)
        return True

    def absorb_padding(self, node: NodeProto) -> None:
        pad, settings = self._writers.get(node.input[0]), attributes(node)
        if pad is None or pad.op_type != "Pad" or attributes(pad).get("mode", b"constant") != b"constant":
            return
        if settings.get("auto_pad", b"NOTSET") != b"NOTSET" or any(pad.input[3:]):
            return
        if not all(name in self.graph.constants for name in pad.input[1:] if name):
            return
        margins, *fill = (self.graph.constants[name] for name in pad.input[1:] if name)
        margins = margins.reshape(2, -1)
        if np.any(fill) or margins[:, :2].any() or margins.min() < 0:
            return
        node.input[0] = pad.input[0]
        self.graph.former_names[pad.input[0]] = pad.output[0]
        settings["pads"] = (margins[:, 2:].ravel() + settings.get("pads", 0)).tolist()
        del node.attribute[:]
        node.attribute.extend(helper.make_attribute(name, value) for name, value in settings.items())

    def absorb_scaling(self, node: NodeProto) -> None:
        """Folds batch normalisation, and constant factors and offsets by channel, into the weight and the bias."""
        graph = self.graph
        while node.output[0] not in graph.output_names and len(self._readers[node.output[0]]) == 1:
            (reader,) = self._readers[node.output[0]]
            weight, bias, axis = weight_of(graph, node), bias_of(graph, node), output_axis(graph, node)
            if (found := self._scaling(reader, node.output[0], weight)) is None:
                return
            factor, offset = found
            if (factor != 1).any():
                if marked_layer(node) in graph.tied:
                    return
                scaled = weight * factor.astype(np.float32).reshape(-1, *[1] * (weight.ndim - 1))
                node.input[1] = self.constant(np.moveaxis(scaled, 0, axis))
            bias = offset if bias is None else bias * factor + offset
            node.input[2:] = [self.constant(bias.astype(np.float32))]
            node.op_type = "Gemm" if node.op_type == "MatMul" else node.op_type
            node.output[0] = reader.output[0]
            self.absorbed.add(reader.output[0])

    def _scaling(self, node: NodeProto, source: str, weight: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]] | None:
        """The factor and the offset that a node applies to each of a layer's outputs, if that is all it does."""
        others = [self.graph.constants.get(name) for name in node.input if name != source]
        arrays = [array.astype(np.float64) for array in others if array is not None and np.isfinite(array).all()]
        if len(arrays) != len(node.input) - 1:
            return None
        if node.op_type == "BatchNormalization" and len(node.output) == 1:
            gain, shift, mean, variance = arrays
            factor = gain / np.sqrt(variance + attributes(node).get("epsilon", 1e-5))
            return factor, shift - mean * factor
        if node.op_type not in ("Add", "Mul") or arrays[0].ndim > weight.ndim:
            return None
        shape = (1,) * (weight.ndim - arrays[0].ndim) + arrays[0].shape
        if shape[1] != arrays[0].size or shape[1] not in (1, len(weight)):
            return None
        values = np.broadcast_to(arrays[0].ravel(), len(weight))
        return (values, np.zeros(len(weight))) if node.op_type == "Mul" else (np.ones(len(weight)), values)
