"""Writes an ONNX graph, float or quantized, as a `.tflite` file. Importing this needs the `litert` extra."""

from automc.runtimes.backends._tflite._convert import convert

__all__ = ["convert"]
