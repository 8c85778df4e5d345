from collections.abc import Sequence
from statistics import NormalDist

from torch import nn

from automc.core import InputError
from automc.policies.methods._method import CompressionMethod, Measured, MethodContext, Probe
from automc.policies.methods._quantization import in_proportion, weight_bits
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.policies.quantization import GradualSparsity
from automc.search_spaces import DENSE, FormatChoice, Prices
from automc.trainers import Hook

_SPARSITIES = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
_TWO_OF_FOUR = (0.0, 0.5)
_FEWEST_BITS_WORTH_A_MASK = 4


class Sparsity(CompressionMethod[FormatChoice]):
    """Unstructured or 2:4 sparsity of each layer's weights."""

    def choices(self, context: MethodContext) -> list[FormatChoice]:
        sparsities = _sparsities(context)
        if context.scheme.sparsity == "2:4" and not set(sparsities) <= set(_TWO_OF_FOUR):
            raise InputError("space.sparsity: with methods.sparsity=2:4, a layer's sparsity is 0 or 0.5")
        densities = tuple(sorted({round(DENSE * (1 - sparsity)) for sparsity in sparsities}))
        if densities == (DENSE,):
            return []
        return [
            FormatChoice(f"{name}.density", densities, name, "density")
            for name, layer in context.structure.layers.items()
            if name not in context.excluded and not layer.transposed
        ]

    def probes(self, choices: Sequence[FormatChoice]) -> list[Probe]:
        """Each layer at its middle density."""
        sparse = {choice: [density for density in choice.options if density != DENSE] for choice in choices}
        return [Probe(2, choice, densities[len(densities) // 2]) for choice, densities in sparse.items()]

    def sensitivities(self, choices: Sequence[FormatChoice], measured: Measured, meter: SensitivityMeter) -> Prices:
        return in_proportion(choices, measured, _energy_lost)

    def training_hooks(self, model: nn.Module) -> tuple[Hook, ...]:
        return (GradualSparsity(model),)


def _sparsities(context: MethodContext) -> tuple[float, ...]:
    """The sparsities that were asked for, or else those that can help the goal."""
    asked, two_of_four = context.space.sparsity, context.scheme.sparsity == "2:4"
    if isinstance(asked, tuple):
        return asked
    if asked is False:
        return (0.0,)
    if two_of_four:
        return _TWO_OF_FOUR
    if asked is True:
        return _SPARSITIES
    fewest_bits = weight_bits(context)[0]
    if "size_bytes" not in context.costs:
        reason = "the runtime multiplies zeros like other weights, so only the file's size gains"
    elif fewest_bits < _FEWEST_BITS_WORTH_A_MASK:
        reason = f"its mask takes a bit for every weight, which saves less than storing them in {fewest_bits} bits"
    else:
        return _SPARSITIES
    context.left_out["sparsity"] = reason
    return (0.0,)


def _energy_lost(density: int) -> float:
    """The share of a normal variable's energy that lies in its smallest values."""
    edge = NormalDist().inv_cdf(1 - density / DENSE / 2)
    return 1 - density / DENSE - 2 * edge * NormalDist().pdf(edge)
