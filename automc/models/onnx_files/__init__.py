"""An ONNX file as a model, for users who do not have its PyTorch code."""

from automc.models.onnx_files._adapter import OnnxAdapter

__all__ = ["OnnxAdapter"]
