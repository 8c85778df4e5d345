"""Export, run and time a file."""

from automc.runtimes._calibration import Ranges, calibrate
from automc.runtimes._coding import WEIGHT_LEVELS, Coding, InputGrid
from automc.runtimes._export import ONNX_SIZE_LIMIT, export_float
from automc.runtimes._kernels import Kernel, KernelTime, time_kernels
from automc.runtimes._quantize import ACTIVATION_LEVELS, quantize
from automc.runtimes._serialise import serialise
from automc.runtimes._session import Session, hardware
from automc.runtimes._timing import time_beside, time_in_turn

__all__ = [
    "ACTIVATION_LEVELS",
    "ONNX_SIZE_LIMIT",
    "WEIGHT_LEVELS",
    "Coding",
    "InputGrid",
    "Kernel",
    "KernelTime",
    "Ranges",
    "Session",
    "calibrate",
    "export_float",
    "hardware",
    "quantize",
    "serialise",
    "time_beside",
    "time_in_turn",
    "time_kernels",
]
