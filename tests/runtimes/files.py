from collections import Counter

import onnx
import onnxruntime

from automc.core import ExportSpec, ModelFile
from automc.runtimes import calibrate, export_float, quantizable_layers, quantize_graph, serialise
from tests.nets import images


def file_of(model, layers=None, opset=18):
    """With `layers` in int8, or else all."""
    graph = export_float(model, images(1), ExportSpec(opset=opset))
    layers = quantizable_layers(graph) if layers is None else layers
    return ModelFile(serialise(quantize_graph(graph, layers, calibrate(graph, layers, images(256)))))


def float_file(*arguments):
    return ModelFile(serialise(export_float(*arguments)))


def kernels_of(file, tmp_path):
    """What a stock ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(file, options)
    return Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)


def distance(found, wanted):
    assert found.shape == wanted.shape
    return float((found - wanted.detach()).norm() / wanted.detach().norm())
