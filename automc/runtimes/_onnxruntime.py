"""ONNX Runtime on the CPU."""

from pathlib import Path
from typing import Any

import onnxruntime as ort

from automc.runtimes._runtime import Runtime, processor
from automc.runtimes._session import Session


def hardware() -> str:
    return f"{processor()}, ONNX Runtime {ort.__version__}"


class OnnxRuntime(Runtime):
    def check(self) -> None:
        """automc depends on it."""

    def hardware(self) -> str:
        return hardware()

    def open(self, file: bytes | Path, threads: int, batch: Any = None) -> Session:
        return Session(file, threads)
