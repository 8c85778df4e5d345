"""ONNX Runtime's other execution providers. Left alone, it answers any trouble with one by using the CPU."""

from collections import Counter
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import onnx.parser
import onnxruntime as ort
import torch

from automc.config import TargetConfig
from automc.core import InputError, Int8Format, ModelFile
from automc.runtimes.backends._onnxruntime import CPU, OnnxRuntime, Session, open_session, session_options
from automc.runtimes.backends._runtime import content_of

_CUDA, _TENSORRT, _XNNPACK = "CUDAExecutionProvider", "TensorrtExecutionProvider", "XnnpackExecutionProvider"
_GPUS = (_CUDA, _TENSORRT)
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
            self.start(onnx.parser.parse_model(_PROBE).SerializeToString(), session_options(threads=1))
        super().check()

    def hardware(self) -> str:
        words = f"{super().hardware()}, {self._name}"
        if self._name in _GPUS and torch.cuda.is_available():
            words += f" on {torch.cuda.get_device_name(int(self.target.options.get('device_id', 0)))}"
        return words

    def load(self, file: ModelFile, threads: int, batch: Any) -> "_ProviderSession":
        session = _ProviderSession(self, file, threads)
        if self._name not in session.nodes:
            raise InputError(f"{self._name} takes none of the model's operators")
        return session

    def cpu_fallback(self, file: ModelFile) -> float | None:
        if self._name == CPU:
            return None
        with self.explaining_failures():
            nodes = self.load(file, 1, None).nodes
        return nodes[CPU] / nodes.total()

    @property
    def packs_weights(self) -> bool:
        """Whether the provider runs a file with packed weights.

        Such a file has uint8 activations, and operators that these providers lack.
        """
        return super().packs_weights and self._name not in (*_GPUS, _XNNPACK)

    @property
    def has_float16(self) -> bool:
        return self._name in _GPUS

    @property
    def may_saturate(self) -> bool:
        return super().may_saturate and self._name not in _GPUS

    @property
    def has_own_latency_table(self) -> bool:
        return False

    @property
    def int8_format(self) -> Int8Format:
        if self._name == CPU:
            return super().int8_format
        int8 = replace(super().int8_format, lstm_kernel=False, tuned=False, width_folding=False)
        if self._name in _GPUS:
            return replace(int8, activations="symmetric", dynamic=False, channel_alignment=1)
        if self._name == _XNNPACK:
            # Its convolutions want activations of their weights' type, and only int8 has a scale for each channel.
            return replace(int8, activations="int8")
        return int8

    def start(self, file: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession:
        name, available = self._name, ort.get_available_providers()
        if name not in available:
            advice = "; it comes with onnxruntime-gpu" if name in _GPUS else ""
            raise InputError(f"This ONNX Runtime has no {name}, only {', '.join(available)}{advice}")
        providers: dict[str, dict[str, Any]] = {name: self.target.options}
        if name == _TENSORRT:
            providers[name] = _tensorrt_options(content_of(ModelFile(file)), self.target.options)
            # What TensorRT leaves should stay on the GPU.
            providers[_CUDA] = {"device_id": self.target.options.get("device_id", 0)}
        session = open_session(file, options, list(providers), provider_options=list(providers.values()))
        if name not in session.get_providers():
            raise InputError(f"{name} is installed but does not start: its device or its libraries are missing")
        return session


class _ProviderSession(Session):
    """A file that is open on an execution provider. `nodes` counts those that each provider took."""

    def __init__(self, provider: Provider, file: ModelFile, threads: int) -> None:
        self._provider = provider
        super().__init__(file, threads)
        parts = self._session.get_provider_graph_assignment_info()
        self.nodes = Counter(part.ep_name for part in parts for _ in part.get_nodes())

    def _open(self, file: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        return self._provider.start(file, options)


def _tensorrt_options(file: bytes, asked: dict[str, Any]) -> dict[str, Any]:
    """The user's options, with the precisions that the file needs and a name of its own in the engine cache."""
    graph = onnx.load_from_string(file).graph
    options: dict[str, Any] = {}
    if any(node.op_type == "QuantizeLinear" for node in graph.node):
        options["trt_int8_enable"] = True
    if any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in graph.initializer):
        options["trt_fp16_enable"] = True
    options |= asked
    # The cache knows a graph by its tensors' names alone, so one trial would be given another's weights.
    digest = sha256(file + repr(sorted(options.items())).encode()).hexdigest()[:16]
    return options | {"trt_engine_cache_prefix": f"{asked.get('trt_engine_cache_prefix', 'automc')}-{digest}"}
