from collections import Counter

import onnx
import onnxruntime


def kernels_of(file, tmp_path):
    """What a stock ONNX Runtime really runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(file, options)
    return Counter(node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node)
