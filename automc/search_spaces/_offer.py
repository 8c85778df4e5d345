"""The precisions and sparsities that layers are offered: those asked for, or else those that can help the goal."""

from collections.abc import Collection
from dataclasses import dataclass

from automc.config import SpaceConfig
from automc.core import FLOAT_BITS, INT8, Cost, InputError, Scheme

DENSE = 100

_BITS_FOR_SIZE = (2, 3, 4, 5, 6, INT8, FLOAT_BITS)
_SPARSITIES = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_FEWEST_BITS_WORTH_A_MASK = 4


@dataclass(frozen=True)
class QuantizationOptions:
    """Each runs from the most compressed to the least."""

    bits: tuple[int, ...]
    activation_bits: tuple[int, ...]
    """For a layer whose weights are not float."""
    densities: tuple[int, ...]
    """The percentage of weights that are not zeros."""
    left_out: dict[str, str]
    """Why each kind of choice that the config leaves to automc is not offered."""


def make_offer(space: SpaceConfig, scheme: Scheme, costs: Collection[Cost]) -> QuantizationOptions:
    left_out: dict[str, str] = {}
    activations = (INT8, FLOAT_BITS) if space.activation_bits == "auto" else space.activation_bits
    narrow = tuple(bits for bits in activations if bits != FLOAT_BITS)
    if space.activation_bits == "auto":
        left_out["activations under 8 bits"] = "the runtime has no kernel for them, and they take no room in the file"

    if space.bits != "auto":
        bits: tuple[int, ...] = space.bits
    elif "size_bytes" in costs:
        bits = _BITS_FOR_SIZE
    else:
        left_out["weights under 8 bits"] = "they are unpacked to int8 at load, so only the file's size gains"
        helps = narrow and ("latency_ms" in costs or space.activation_bits != "auto")
        bits = (INT8, FLOAT_BITS) if helps else (FLOAT_BITS,)
        if not helps:
            left_out["int8"] = (
                "it saves no MACs and no parameters" if narrow else "with float activations it runs no faster"
            )
    if FLOAT_BITS not in activations:
        bits = tuple(each for each in bits if each != FLOAT_BITS)
    if not bits:
        raise InputError("space.activation_bits needs 32 too: a layer with float weights has a float input")

    asked = space.sparsity is True or (space.sparsity == "auto" and scheme.sparsity == "2:4")
    if isinstance(space.sparsity, tuple):
        sparsities = space.sparsity
    elif asked or (space.sparsity == "auto" and "size_bytes" in costs and bits[0] >= _FEWEST_BITS_WORTH_A_MASK):
        sparsities = (0.0, 0.5) if scheme.sparsity == "2:4" else _SPARSITIES
    else:
        sparsities = (0.0,)
        if space.sparsity == "auto":
            left_out["sparsity"] = (
                f"its mask takes a bit for every weight, which saves less than storing them in {bits[0]} bits"
                if "size_bytes" in costs
                else "the runtime multiplies zeros like other weights, so only the file's size gains"
            )
    if scheme.sparsity == "2:4" and not set(sparsities) <= {0.0, 0.5}:
        raise InputError("space.sparsity: with methods.sparsity=2:4, a layer's sparsity is 0 or 0.5")
    densities = tuple(sorted({round(DENSE * (1 - sparsity)) for sparsity in sparsities}))
    return QuantizationOptions(bits, narrow or (FLOAT_BITS,), densities, left_out)
