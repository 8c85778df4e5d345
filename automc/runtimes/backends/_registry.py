"""From a target to its runtime."""

import re
from pathlib import Path

from automc.config import TargetConfig
from automc.core import GGUF, ONNX, InputError
from automc.runtimes.backends._litert import LiteRt
from automc.runtimes.backends._llamacpp import LlamaCpp
from automc.runtimes.backends._onnxruntime import OnnxRuntime
from automc.runtimes.backends._openvino import OpenVino
from automc.runtimes.backends._providers import SHORT_NAMES, Provider
from automc.runtimes.backends._runtime import Runtime

RUNTIMES: dict[str, type[Runtime]] = {
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "litert": LiteRt,
    "llamacpp": LlamaCpp,
}


def runtime_of(target: TargetConfig) -> Runtime:
    if target.runtime in RUNTIMES:
        if target.options:
            raise InputError(f"target.options: are for an execution provider, such as cuda, not for {target.runtime}")
        return RUNTIMES[target.runtime](target)
    if target.runtime in SHORT_NAMES or re.fullmatch(r"\w+ExecutionProvider", target.runtime):
        return Provider(target)
    names = ", ".join([*RUNTIMES, *SHORT_NAMES])
    raise InputError(f"target.runtime: expected {names}, or the name of an ExecutionProvider, got {target.runtime!r}")


def converting_runtime(path: Path) -> str | None:
    """The name of the runtime that converts an ONNX file to the format that this path's suffix names, if one does."""
    for name, runtime in RUNTIMES.items():
        if runtime.file_name not in (ONNX, GGUF) and Path(runtime.file_name).suffix == path.suffix:
            return name
    return None
