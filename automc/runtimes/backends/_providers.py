"""ONNX Runtime's other execution providers. Left alone, it answers any trouble with one by using the CPU."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx.parser
import onnxruntime as ort
import torch

from automc.config import TargetConfig
from automc.core import InputError, Int8Format, ModelFile
from automc.runtimes.backends._onnxruntime import CPU, OnnxRuntime, Session, open_session, session_options

_CUDA, _TENSORRT = "CUDAExecutionProvider", "TensorrtExecutionProvider"
SHORT_NAMES = {"cuda": _CUDA, "tensorrt": _TENSORRT}
_PROBE = '<ir_version: 7, opset_import: ["": 13]> probe (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }'


class Provider(OnnxRuntime):
    """ONNX Runtime with the execution provider that `target.runtime` names."""

    is_thread_safe = False
    computes_on_calling_thread = False

    def __init__(self, target: TargetConfig) -> None:
        super().__init__(target)
        self._name = SHORT_NAMES.get(target.runtime, target.runtime)

    def check(self) -> None:
        # A provider is listed even where its driver is missing.
        with self.explaining_failures():
            _started(self._name, onnx.parser.parse_model(_PROBE).SerializeToString(), session_options(threads=1))
        super().check()

    def hardware(self) -> str:
        on_gpu = self._name in (_CUDA, _TENSORRT) and torch.cuda.is_available()
        return f"{super().hardware()}, {self._name}" + (f" on {torch.cuda.get_device_name(0)}" if on_gpu else "")

    def load(self, file: ModelFile, threads: int, batch: Any) -> Session:
        return _ProviderSession(self._name, file, threads)

    @property
    def has_own_latency_table(self) -> bool:
        return False

    @property
    def int8_format(self) -> Int8Format:
        return replace(super().int8_format, lstm_kernel=self._name == CPU, tuned=self._name == CPU)


class _ProviderSession(Session):
    """A file that is open on an execution provider, which must take some of its operators."""

    def __init__(self, provider: str, file: ModelFile, threads: int) -> None:
        self._provider = provider
        super().__init__(file, threads)

    def _open(self, file: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        session = _started(self._provider, file, options)
        if self._provider not in {part.ep_name for part in session.get_provider_graph_assignment_info()}:
            raise InputError(f"{self._provider} takes none of the model's operators, which would all run on the CPU")
        return session


def _started(provider: str, file: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession:
    available = ort.get_available_providers()
    if provider not in available:
        advice = "; it comes with onnxruntime-gpu" if provider in (_CUDA, _TENSORRT) else ""
        raise InputError(f"This ONNX Runtime has no {provider}, only {', '.join(available)}{advice}")
    # What TensorRT leaves should stay on the GPU.
    session = open_session(file, options, [provider, _CUDA] if provider == _TENSORRT else [provider])
    if provider not in session.get_providers():
        raise InputError(f"{provider} is installed but does not start: its device or its libraries are missing")
    return session
