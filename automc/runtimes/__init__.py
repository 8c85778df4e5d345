"""Export, run and time a file."""

from automc.runtimes._calibration import Ranges, calibrate
from automc.runtimes._coding import WEIGHT_LEVELS, InputGrid, QuantizedWeight
from automc.runtimes._comparison import Comparison, compare_files
from automc.runtimes._export import ONNX_SIZE_LIMIT, export_float
from automc.runtimes._kernels import time_kernels
from automc.runtimes._quantize import ACTIVATION_LEVELS, quantize
from automc.runtimes._registry import check_target, open_file, stores_coded, tflite_of
from automc.runtimes._runner import Runner
from automc.runtimes._serialise import serialise
from automc.runtimes._session import Session
from automc.runtimes._stopwatch import LatencyTimer, Timed
from automc.runtimes._timing import Timing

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
    "Session",
    "Timed",
    "Timing",
    "calibrate",
    "check_target",
    "compare_files",
    "export_float",
    "open_file",
    "quantize",
    "serialise",
    "stores_coded",
    "tflite_of",
    "time_kernels",
]
