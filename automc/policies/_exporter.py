"""Turns a compressed model into the file that ships."""

from typing import Any

from torch import nn

from automc.core import Calibration, ExportSpec, Policy
from automc.policies._factors import with_factors
from automc.policies.quantization import FEWEST_TABLE_BITS, TABLE_BITS, convert, packable_tables
from automc.runtimes import calibrate, export_float, in_float16, quantize_graph, serialise


class Exporter:
    """Exports a model once, and then calibrates and quantizes that graph."""

    def __init__(self, model: nn.Module, policy: Policy, example: Any, spec: ExportSpec) -> None:
        self.model, self._packed = convert(model)
        """Without its quantizers."""
        self._graph, self._int8 = export_float(self.model, example, spec), spec.int8
        self._layers = with_factors(policy.int8, policy.ranks)
        self._float16 = with_factors(policy.float16, policy.ranks)
        is_packed = policy.settings.get(TABLE_BITS) == FEWEST_TABLE_BITS
        self._tables = packable_tables(self.model, policy.other_int8) if is_packed else []

    def calibrate(self, sample: Any, threads: int = 1) -> Calibration:
        return calibrate(self._graph, self._layers, sample, threads, self._int8, self._packed)

    def file(self, calibration: Calibration) -> bytes:
        graph = quantize_graph(self._graph, self._layers, calibration, self._int8, self._packed, self._tables)
        return serialise(in_float16(graph, self._float16))
