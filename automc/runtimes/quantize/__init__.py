"""Post-training quantization of an ONNX graph: planning, calibration and writing."""
