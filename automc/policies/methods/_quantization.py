"""Quantization as a compression method: each layer's choice of bits."""

from collections.abc import Callable, Sequence
from statistics import median

from torch import nn

from automc.core import FLOAT16, FLOAT_BITS, INT8, LEAST_DIVERGENCE, InputError
from automc.policies.methods._method import UNMEASURED, CompressionMethod, Measured, MethodContext, Probe
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.policies.quantization import OscillationDampening
from automc.runtimes import runtime_of
from automc.search_spaces import FormatChoice, Prices
from automc.surrogates import priors
from automc.trainers import Hook

_BITS_FOR_SIZE = (2, 3, 4, 5, 6, INT8, FLOAT_BITS)


class Quantization(CompressionMethod[FormatChoice]):
    """Mixed-precision quantization of each layer's weights and input: post-training at 8 bits, and QAT below."""

    def choices(self, context: MethodContext) -> list[FormatChoice]:
        bits, activation_bits = weight_bits(context), _quantized_activations(context) or (FLOAT_BITS,)
        _explain_what_is_left_out(context, bits)
        choices = []
        for name, layer in context.structure.layers.items():
            if name in context.excluded or bits == (FLOAT_BITS,):
                continue
            if layer.transposed:  # It is plain int8 or float.
                plain = tuple(sorted({max(each, INT8) for each in bits}))
                choices.append(FormatChoice(f"{name}.bits", plain, name, "bits"))
                continue
            choices.append(FormatChoice(f"{name}.bits", bits, name, "bits", activation_bits[-1]))
            if len(activation_bits) > 1:
                choices.append(FormatChoice(f"{name}.activation_bits", activation_bits, name, "activation_bits"))
        return choices

    def probes(self, choices: Sequence[FormatChoice]) -> list[Probe]:
        """Each layer in its fewest bits, and in int8."""
        fewest = [Probe(2, choice, choice.options[0]) for choice in choices if choice.options[0] < INT8]
        in_int8 = [choice for choice in choices if choice.attribute == "bits" and choice.options[0] <= INT8]
        return fewest + [Probe(3, choice, INT8) for choice in in_int8]

    def measure(self, choice: FormatChoice, option: int, meter: SensitivityMeter) -> float:
        if choice.attribute == "activation_bits":
            return meter.of_point({f"{choice.layer}.bits": INT8, choice.name: option})
        if option != INT8:
            return meter.of_point({choice.name: option})
        return meter.of_int8(choice.layer)

    def sensitivities(self, choices: Sequence[FormatChoice], measured: Measured, meter: SensitivityMeter) -> Prices:
        """The other bit-widths follow the error that they leave in normally distributed numbers. float16 is free."""
        found = in_proportion(choices, measured, lambda bits: priors.ROUNDING_ERRORS.get(bits, 0.0))
        for choice in choices:
            for bits in choice.options:
                if choice.attribute == "bits" and bits <= INT8:
                    found[choice.name][bits] += measured.get((choice.name, INT8), LEAST_DIVERGENCE)
        return found

    def training_hooks(self, model: nn.Module) -> tuple[Hook, ...]:
        return (OscillationDampening(),)


def in_proportion(
    choices: Sequence[FormatChoice], measured: Measured, error: Callable[[int], float]
) -> dict[str, dict[int, float]]:
    """Sensitivities that are proportional to each option's `error` in the weights, through a measured one."""
    rates = {
        choice.name: measured[choice.name, option] / error(option)
        for choice in choices
        for option in choice.options
        if error(option) and (choice.name, option) in measured
    }
    usual = median(rates.values() or [UNMEASURED])
    return {
        choice.name: {
            option: priors.ROUNDING_DISCOUNT * rates.get(choice.name, usual) * error(option)
            for option in choice.options
        }
        for choice in choices
    }


def weight_bits(context: MethodContext) -> tuple[int, ...]:
    """The bit-widths that were asked for, or else those that can help the goal."""
    space = context.space
    if space.bits != "auto":
        bits: tuple[int, ...] = space.bits
    elif "size_bytes" in context.costs:
        bits = _BITS_FOR_SIZE
    elif _quantized_activations(context) and ("latency_ms" in context.costs or space.activation_bits != "auto"):
        bits = (INT8, FLOAT_BITS)
    else:
        bits = (FLOAT_BITS,)
    if space.bits == "auto" and "latency_ms" in context.costs and runtime_of(context.config.target).has_float16:
        bits = tuple(sorted({*bits, FLOAT16}))
    if space.activation_bits != "auto" and FLOAT_BITS not in space.activation_bits:
        bits = tuple(each for each in bits if each <= INT8)
    if not bits:
        raise InputError("space.activation_bits needs 32 too: a layer with float weights has a float input")
    return bits


def _quantized_activations(context: MethodContext) -> tuple[int, ...]:
    asked = context.space.activation_bits
    return (INT8,) if asked == "auto" else tuple(bits for bits in asked if bits != FLOAT_BITS)


def _explain_what_is_left_out(context: MethodContext, bits: tuple[int, ...]) -> None:
    left_out = context.left_out
    if context.space.activation_bits == "auto":
        left_out["activations under 8 bits"] = "the runtime has no kernel for them, and they take no room in the file"
    if context.space.bits != "auto" or "size_bytes" in context.costs:
        return
    left_out["weights under 8 bits"] = "they are unpacked to int8 at load, so only the file's size gains"
    if INT8 not in bits and _quantized_activations(context):
        left_out["int8"] = "it saves no MACs and no parameters"
    elif INT8 not in bits:
        left_out["int8"] = "with float activations it runs no faster"
