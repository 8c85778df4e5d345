"""Export, run and time a file."""

from automc.runtimes.backends._onnxruntime import Session
from automc.runtimes.backends._registry import check_target, open_file, runtime_of, stores_coded, tflite_of
from automc.runtimes.backends._runner import Runner
from automc.runtimes.backends._runtime import Runtime
from automc.runtimes.export._export import ONNX_SIZE_LIMIT, export_float
from automc.runtimes.export._serialise import serialise
from automc.runtimes.quantize._calibration import Ranges, calibrate
from automc.runtimes.quantize._formats import WEIGHT_LEVELS, InputGrid, QuantizedWeight
from automc.runtimes.quantize._writer import ACTIVATION_LEVELS, quantize
from automc.runtimes.timing._comparison import Comparison, compare_files
from automc.runtimes.timing._kernels import time_kernels
from automc.runtimes.timing._statistics import Timing
from automc.runtimes.timing._timer import LatencyTimer, Timed

__all__ = [
    "ACTIVATION_LEVELS",
    "ONNX_SIZE_LIMIT",
    "WEIGHT_LEVELS",
    "Comparison",
    "InputGrid",
    "LatencyTimer",
    "QuantizedWeight",
    "Ranges",
    "Runner",
    "Runtime",
    "Session",
    "Timed",
    "Timing",
    "calibrate",
    "check_target",
    "compare_files",
    "export_float",
    "open_file",
    "quantize",
    "runtime_of",
    "serialise",
    "stores_coded",
    "tflite_of",
    "time_kernels",
]
