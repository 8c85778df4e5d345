"""Weights in few bits, and sparse weights: after training (GPTQ) and during it (QAT)."""

from automc.policies.quantization._gptq import round_weights
from automc.policies.quantization._hooks import GradualSparsity, OscillationDampening
from automc.policies.quantization._quantizer import Quantizer
from automc.policies.quantization._simulation import (
    attach,
    convert,
    new_quantizers,
    outputs_with_int8,
    quantized_layers,
    restore,
)
from automc.policies.quantization._tables import FEWEST_TABLE_BITS, TABLE_BITS, packable_tables

__all__ = [
    "FEWEST_TABLE_BITS",
    "TABLE_BITS",
    "GradualSparsity",
    "OscillationDampening",
    "Quantizer",
    "attach",
    "convert",
    "new_quantizers",
    "outputs_with_int8",
    "packable_tables",
    "quantized_layers",
    "restore",
    "round_weights",
]
