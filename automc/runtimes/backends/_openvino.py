"""OpenVINO on the CPU. It reads the ONNX file as it is."""

import sys
from dataclasses import replace
from functools import cache
from types import ModuleType
from typing import Any

from numpy.typing import NDArray

from automc.core import Int8Format, ModelFile
from automc.runtimes.backends._runner import Feed, Runner
from automc.runtimes.backends._runtime import Runtime

_TELEMETRY = "openvino_telemetry"
_SETTINGS = {
    "PERFORMANCE_HINT": "LATENCY",
    # Where the processor has bfloat16, float layers would otherwise run in it, and score differently elsewhere.
    "INFERENCE_PRECISION_HINT": "f32",
    # Trials that run side by side would all be pinned to the first cores.
    "ENABLE_CPU_PINNING": False,
}


class OpenVino(Runtime):
    """Intel's runtime. It refuses QLinearConv with a scale for each channel, so it takes no packed weights."""

    def version(self) -> str:
        return f"OpenVINO {self._library().__version__.partition('-')[0]}"

    def load(self, file: ModelFile, threads: int, batch: Any) -> Runner:
        return _Request(_core(self._library()), file, threads, batch)

    @property
    def int8_format(self) -> Int8Format:
        # It runs dynamic int8 in float. At fixed shapes it does so too with layers that share their zero points.
        return replace(super().int8_format, dynamic=False, weight_zero_points=False)

    def _library(self) -> ModuleType:
        if _TELEMETRY in sys.modules:
            return self.import_extra("openvino")
        # Importing OpenVINO sends a report and writes an id into the home folder, unless this package is missing.
        sys.modules[_TELEMETRY] = None  # type: ignore[assignment]
        try:
            return self.import_extra("openvino")
        finally:
            sys.modules.pop(_TELEMETRY, None)


@cache
def _core(library: ModuleType) -> Any:
    """One for the process. Each installs a signal stack, and if two end out of order, the next signal crashes it."""
    return library.Core()


class _Request(Runner):
    """A compiled model's inference request."""

    def __init__(self, core: Any, file: ModelFile, threads: int, batch: Any) -> None:
        model = core.read_model(file.source)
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
