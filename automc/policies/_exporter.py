"""Turns a compressed model into the file that ships."""

from typing import Any

from torch import nn

from automc.core import ExportSpec, Policy
from automc.policies.quantization import convert
from automc.runtimes import Ranges, calibrate, export_float, quantize, serialise


class Exporter:
    def __init__(self, model: nn.Module, policy: Policy, example: Any, form: ExportSpec) -> None:
        self.model, self._codings = convert(model)
        """Without its quantizers."""
        self._graph, self._int8 = export_float(self.model, example, form), policy.int8

    def calibrate(self, sample: Any, threads: int = 1) -> Ranges:
        return calibrate(self._graph, self._int8, sample, threads)

    def file(self, ranges: Ranges) -> bytes:
        return serialise(quantize(self._graph, self._int8, ranges, self._codings))
