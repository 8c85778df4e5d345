from collections.abc import Sequence
from dataclasses import dataclass

from automc.core import FLOAT_BITS, INT8, LEAST_DIVERGENCE
from automc.policies.methods._method import CompressionMethod, Measured, MethodContext, Probe
from automc.policies.methods._quantization import weight_bits
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.search_spaces import CompressionChoice, Edits, Prices


@dataclass(frozen=True)
class _OtherBitsChoice(CompressionChoice):
    """The bits of all the weights that are in no layer."""

    @property
    def in_int8(self) -> int:
        return INT8

    def write(self, option: int, edits: Edits) -> None:
        edits.quantizes_others = option == INT8


class OtherWeights(CompressionMethod[_OtherBitsChoice]):
    """int8 for a model that has only tables, recurrent layers and the like. In others, those follow the layers."""

    def choices(self, context: MethodContext) -> list[_OtherBitsChoice]:
        has_layers = context.structure.layers.keys() - context.excluded
        if has_layers or not set(context.other_weights) - context.excluded or INT8 not in weight_bits(context):
            return []
        return [_OtherBitsChoice("other_weights.bits", (INT8, FLOAT_BITS))]

    def probes(self, choices: Sequence[_OtherBitsChoice]) -> list[Probe]:
        """No probes, since the trial of plain int8 has measured the only option."""
        return []

    def sensitivities(self, choices: Sequence[_OtherBitsChoice], measured: Measured, meter: SensitivityMeter) -> Prices:
        return {choice.name: {INT8: LEAST_DIVERGENCE, FLOAT_BITS: 0.0} for choice in choices}
