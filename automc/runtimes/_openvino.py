"""OpenVINO on the CPU. It reads the ONNX file as it is."""

import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from automc.runtimes._runner import Feed, Runner
from automc.runtimes._runtime import Runtime, processor

_TELEMETRY = "openvino_telemetry"
_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    # Where the processor has bfloat16, float layers would otherwise run in it, and score differently elsewhere.
    "INFERENCE_PRECISION_HINT": "f32",
    # Trials that run side by side would all be pinned to the first cores.
    "ENABLE_CPU_PINNING": False,
}


class OpenVino(Runtime):
    # It refuses QLinearConv with a scale for each channel, which files with packed weights use.
    unpacks = False

    def check(self) -> None:
        self._library()

    def hardware(self) -> str:
        return f"{processor()}, OpenVINO {self._library().__version__.partition('-')[0]}"

    def open(self, file: bytes | Path, threads: int, batch: Any = None) -> Runner:
        return _Request(self._library().Core(), file, threads, batch)

    def _library(self) -> ModuleType:
        if _TELEMETRY in sys.modules:
            return self._imported("openvino")
        # Importing OpenVINO sends a report and writes an id into the home folder, unless this package is missing.
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
        try:
            return self._imported("openvino")
        finally:
            sys.modules.pop(_TELEMETRY, None)


class _Request(Runner):
    def __init__(self, core: Any, file: bytes | Path, threads: int, batch: Any) -> None:
        model = core.read_model(file)
        first = next((axis for port in model.inputs[:1] for axis in port.partial_shape), None)
        names = [parameter.friendly_name for parameter in model.get_parameters()]
        super().__init__(names, first.get_length() if first is not None and first.is_static else None)
        if batch is not None:
            # Kernels that are compiled for fixed shapes are faster.
            model.reshape({at: list(array.shape) for at, array in enumerate(self.feed(batch).values())})
        compiled = core.compile_model(model, "CPU", _SETTINGS | {"INFERENCE_NUM_THREADS": threads})
        self._request = compiled.create_infer_request()

    def run(self, feed: Feed) -> list[NDArray[Any]]:
        return list(self._request.infer(list(feed.values()), share_inputs=True).to_tuple())
