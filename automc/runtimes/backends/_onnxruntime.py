"""ONNX Runtime on the CPU."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnxruntime as ort
from numpy.typing import NDArray

from automc.core import Int8Format, ModelFile
from automc.runtimes._onnx_graph import PACKING_OPSET
from automc.runtimes.backends._runner import Feed, Runner
from automc.runtimes.backends._runtime import Runtime, processor

CPU = "CPUExecutionProvider"
# An error is raised, and need not be printed as well.
_FATAL_ONLY = 4


def session_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _FATAL_ONLY
    # Otherwise an idle session's threads spin, and slow the file that is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def open_session(
    file: bytes | Path, options: ort.SessionOptions, providers: Sequence[str] = (CPU,), **settings: Any
) -> ort.InferenceSession:
    # With its fallback, the runtime answers a provider's error by trying again on the CPU.
    return ort.InferenceSession(file, options, providers=list(providers), enable_fallback=0, **settings)


class Session(Runner):
    """A file that is open on ONNX Runtime's CPU provider, with the settings that a deployer would use."""

    def __init__(self, file: ModelFile | bytes, threads: int = 1) -> None:
        self._session = self._open(file.source if isinstance(file, ModelFile) else file, session_options(threads))
        inputs = self._session.get_inputs()
        first = next((axis for slot in inputs[:1] for axis in slot.shape), None)
        super().__init__([slot.name for slot in inputs], first if isinstance(first, int) else None)

    def _open(self, file: bytes | Path, options: ort.SessionOptions) -> ort.InferenceSession:
        return open_session(file, options)

    def run(self, feed: Feed) -> list[NDArray[Any]]:
        return self._session.run(None, feed)


class OnnxRuntime(Runtime):
    """The default runtime, which automc depends on."""

    is_thread_safe = True
    computes_on_calling_thread = True

    def version(self) -> str:
        return f"ONNX Runtime {ort.__version__}"

    def load(self, file: ModelFile, threads: int, batch: Any) -> Session:
        return Session(file, threads)

    @property
    def packs_weights(self) -> bool:
        return self.target.opset >= PACKING_OPSET

    @property
    def has_own_latency_table(self) -> bool:
        return not self.target.command

    @property
    def int8_format(self) -> Int8Format:
        folds = self.target.width_folding
        if folds == "auto":
            folds = self.is_timed_here and "avx512_vnni" in processor()
        return Int8Format(weight_levels=super().int8_format.weight_levels, tuned=True, width_folding=folds)
