"""Exports, quantizes, runs and times a model's file."""

from automc.runtimes._onnx_graph import OnnxGraph
from automc.runtimes.backends._llamacpp import PROMPT_TOKENS, timed_tokens
from automc.runtimes.backends._onnxruntime import Session
from automc.runtimes.backends._registry import converting_runtime, runtime_of
from automc.runtimes.backends._runner import Batches, Runner
from automc.runtimes.backends._runtime import Runtime
from automc.runtimes.export._checks import (
    Fault,
    check_free_axes,
    find_failing_axis,
    find_fault,
    finite,
    lines_that_read_data,
)
from automc.runtimes.export._export import (
    BATCH,
    ONNX_SIZE_LIMIT,
    CodeLine,
    ExportError,
    declared_axes,
    export_float,
    simplified,
    trace,
)
from automc.runtimes.export._serialise import serialise, with_output_names
from automc.runtimes.export._tuning import tuned
from automc.runtimes.quantize._calibration import calibrate
from automc.runtimes.quantize._coverage import LayerShape, left_float, quantizable_layers
from automc.runtimes.quantize._float16 import in_float16
from automc.runtimes.quantize._formats import ACTIVATION_LEVELS, WEIGHT_LEVELS, InputGrid, QuantizedWeight
from automc.runtimes.quantize._quantize import quantize_graph
from automc.runtimes.quantize._tables import FourBitTable
from automc.runtimes.timing._comparison import Comparison, compare_files
from automc.runtimes.timing._statistics import Timing
from automc.runtimes.timing._timer import LatencyTimer, Timed

__all__ = [
    "ACTIVATION_LEVELS",
    "BATCH",
    "ONNX_SIZE_LIMIT",
    "PROMPT_TOKENS",
    "WEIGHT_LEVELS",
    "Batches",
    "CodeLine",
    "Comparison",
    "ExportError",
    "Fault",
    "FourBitTable",
    "InputGrid",
    "LatencyTimer",
    "LayerShape",
    "OnnxGraph",
    "QuantizedWeight",
    "Runner",
    "Runtime",
    "Session",
    "Timed",
    "Timing",
    "calibrate",
    "check_free_axes",
    "compare_files",
    "converting_runtime",
    "declared_axes",
    "export_float",
    "find_failing_axis",
    "find_fault",
    "finite",
    "in_float16",
    "left_float",
    "lines_that_read_data",
    "quantizable_layers",
    "quantize_graph",
    "runtime_of",
    "serialise",
    "simplified",
    "timed_tokens",
    "trace",
    "tuned",
    "with_output_names",
]
