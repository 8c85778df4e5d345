from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from automc.core import INT8, InputError, Policy
from automc.models import forward
from automc.policies.methods._method import CompressionMethod, MethodContext
from automc.policies.methods._quantization import weight_bits
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.policies.quantization import FEWEST_TABLE_BITS, TABLE_BITS, packable_tables
from automc.runtimes import FourBitTable
from automc.search_spaces import CompressionChoice, Edits


@dataclass(frozen=True)
class _TableBitsChoice(CompressionChoice):
    """The bits of the large embedding tables, where they are quantized."""

    tables: tuple[str, ...]

    def can_follow(self, option: int, trained: int) -> bool:
        return True

    def write(self, option: int, edits: Edits) -> None:
        super().write(option, edits)
        if option != INT8:
            edits.quantizes_others = True
            edits.table_bits = dict.fromkeys(self.tables, option)

    def read(self, policy: Policy) -> int:
        return self._nearest(policy.settings.get(TABLE_BITS, INT8))


class TableBits(CompressionMethod[_TableBitsChoice]):
    """Four bits for embedding tables, where layers may take so few. They are rounded on export, as int8 is."""

    settings = (TABLE_BITS,)

    def choices(self, context: MethodContext) -> list[_TableBitsChoice]:
        if not context.other_weights or min(weight_bits(context)) > FEWEST_TABLE_BITS:
            return []
        tables = packable_tables(context.model, set(context.other_weights) - context.excluded)
        return [_TableBitsChoice(TABLE_BITS, (FEWEST_TABLE_BITS, INT8), tuple(tables))] if tables else []

    def apply(self, model: nn.Module, settings: Mapping[str, int], sample: Any) -> None:
        """The model keeps its unrounded rows."""
        if settings[TABLE_BITS] not in (FEWEST_TABLE_BITS, INT8):
            raise InputError(f"The policy's {TABLE_BITS} must be 4 or 8, not {settings[TABLE_BITS]}")

    def measure(self, choice: _TableBitsChoice, option: int, meter: SensitivityMeter) -> float:
        model = deepcopy(meter.model)
        for name in choice.tables:
            weight = model.get_parameter(f"{name}.weight").detach()
            weight.copy_(torch.from_numpy(FourBitTable.of(weight.numpy()).floats()))
        return meter.of_outputs(forward(model, meter.inputs))
