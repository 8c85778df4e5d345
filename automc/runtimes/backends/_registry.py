"""From a target to its runtime."""

import re

from automc.config import TargetConfig
from automc.core import InputError, ModelFile
from automc.runtimes.backends._litert import LiteRt
from automc.runtimes.backends._onnxruntime import OnnxRuntime
from automc.runtimes.backends._openvino import OpenVino
from automc.runtimes.backends._providers import SHORT_NAMES, Provider
from automc.runtimes.backends._runner import Runner
from automc.runtimes.backends._runtime import Runtime

RUNTIMES: dict[str, type[Runtime]] = {
    "onnxruntime": OnnxRuntime,
    "openvino": OpenVino,
    "litert": LiteRt,
}


def runtime_of(target: TargetConfig) -> Runtime:
    if target.runtime in RUNTIMES:
        return RUNTIMES[target.runtime](target)
    if target.runtime in SHORT_NAMES or re.fullmatch(r"\w+ExecutionProvider", target.runtime):
        return Provider(target)
    names = ", ".join([*RUNTIMES, *SHORT_NAMES])
    raise InputError(f"target.runtime: expected {names}, or the name of an ExecutionProvider, got {target.runtime!r}")


def check_target(target: TargetConfig) -> None:
    runtime_of(target).check()


def open_file(file: bytes, target: TargetConfig, threads: int = 1) -> Runner:
    return runtime_of(target).open(ModelFile(file), threads)


def tflite_of(file: bytes, target: TargetConfig) -> bytes:
    return runtime_of(target).extra_files(ModelFile(file)).get("model.tflite", ModelFile(b"")).read()


def stores_coded(target: TargetConfig) -> bool:
    return runtime_of(target).packs_weights
