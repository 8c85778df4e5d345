"""Quantizes a language model to ggml's types, and makes its scales trainable."""

from automc.policies.gguf._fisher import FisherStatistics, measure_importance
from automc.policies.gguf._quantize import BlockJob, QuantizedMatrix, TableJob
from automc.policies.gguf._trainable import TrainableModel

__all__ = ["BlockJob", "FisherStatistics", "QuantizedMatrix", "TableJob", "TrainableModel", "measure_importance"]
