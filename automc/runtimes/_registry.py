"""From a target to its runtime."""

from automc.config import TargetConfig
from automc.runtimes._command import check_command
from automc.runtimes._litert import LiteRt
from automc.runtimes._onnxruntime import OnnxRuntime
from automc.runtimes._openvino import OpenVino
from automc.runtimes._packing import PACKING_OPSET
from automc.runtimes._providers import Provider
from automc.runtimes._runner import Runner
from automc.runtimes._runtime import Runtime

RUNTIMES: dict[str, type[Runtime]] = {
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "litert": LiteRt,
}


def runtime_of(target: TargetConfig) -> Runtime:
    return RUNTIMES.get(target.runtime, Provider)(target)


def check_target(target: TargetConfig) -> None:
    runtime_of(target).check()
    # With a resource, only the node that has it needs the command.
    if target.command and not target.resource:
        check_command(target.command)


def open_file(file: bytes, target: TargetConfig, threads: int = 1) -> Runner:
    runtime = runtime_of(target)
    with runtime.explaining_failures():
        return runtime.open(file, threads)


def tflite_of(file: bytes, target: TargetConfig) -> bytes:
    """Empty for a runtime that reads the ONNX file."""
    runtime = runtime_of(target)
    with runtime.explaining_failures():
        return runtime.shipped(file) if runtime.suffix == ".tflite" else b""


def stores_coded(target: TargetConfig) -> bool:
    """Whether the file that ships can hold packed low-bit or sparse weights."""
    return target.opset >= PACKING_OPSET and runtime_of(target).unpacks
