"""Measures how far each choice, made alone, moves the model's outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import NormalDist, median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.core import FLOAT_BITS, INT8, LEAST_DIVERGENCE
from automc.models import forward
from automc.policies import Pruner, Ranking, outputs_with_int8
from automc.search_spaces._menu import REMOVED, CompressionSpace, LayerChoice
from automc.search_spaces._offer import DENSE
from automc.tasks import Task

# The original is all but certain of its training examples, so its plain predictions hardly move. Softened ones do.
_TEMPERATURE = 4.0
# Rounding noise is alike in every example, so few will do.
_EXAMPLES_FOR_BITS = 16
# Those of the best uniform quantizer, by bits (Max, 1960).
_ROUNDING_ERRORS = {2: 0.119, 3: 0.0374, 4: 0.0115, 5: 0.0035, 6: 0.00104, 7: 0.0003}
# Cuts in several layers compound. Rounding errors are independent, and the later layers' refit takes much of them back.
_ROUNDING_DISCOUNT = 0.3


@dataclass(frozen=True)
class Sensitivities:
    divergences: dict[str, dict[int, float]]
    """By knob and option."""
    complete: bool
    """False if time ran out, and some were inferred from the others."""


@torch.no_grad()
def measure_sensitivities(
    menu: CompressionSpace,
    model: nn.Module,
    pruner: Pruner,
    rankings: Mapping[str, Ranking],
    task: Task,
    sample: Any,
    unseen: Any,
    out_of_time: Callable[[], bool],
) -> Sensitivities:
    """Tries each block's removal, two widths of each group, and each layer in int8, in few bits and sparse.

    The other widths follow the ranking's own measure of loss, through the measured ones. The other bits and densities
    follow the error that they leave in normally distributed numbers.

    A refit can learn a small sample by heart. Then `unseen` is another batch to measure on; otherwise it is None.
    """
    few = tree_map(lambda tensor: tensor[:_EXAMPLES_FOR_BITS], sample)
    few_outputs = forward(model, few)

    wanted = pruner.outputs if unseen is None else forward(model, unseen)

    def divergence(knob: LayerChoice, option: int) -> float:
        outputs: tuple[list[Tensor], list[Tensor]]
        if knob.is_bits and option == INT8:
            outputs = outputs_with_int8(model, knob.layer, few), few_outputs
        else:
            point = {f"{knob.layer}.bits": INT8} if knob.kind == "activation_bits" else {}
            pruned = pruner.apply(menu.policy(point | {knob.name: option}), rankings, local=True)
            outputs = pruned.outputs if unseen is None else forward(pruned.model, unseen), wanted
        return max(float(task.divergence(*outputs, _TEMPERATURE).nan_to_num(100.0)) / _TEMPERATURE, LEAST_DIVERGENCE)

    narrower = {knob: [width for width in knob.options[:-1] if width] for knob in menu.knobs if knob.group}
    probes = [(knob, REMOVED) for knob in menu.knobs if knob.block]
    probes += [(knob, widths[len(widths) // 2]) for knob, widths in narrower.items() if widths]
    lossy = {knob: options for knob in menu.knobs if (options := [each for each in knob.options if _error(knob, each)])}
    probes += [(knob, options[len(options) // 2 if knob.kind == "density" else 0]) for knob, options in lossy.items()]
    probes += [(knob, INT8) for knob in menu.knobs if knob.is_bits]
    probes += [(knob, widths[0]) for knob, widths in narrower.items() if len(widths) > 1]
    measured = {probe: divergence(*probe) for probe in probes if not out_of_time()}

    def loss(knob: LayerChoice, width: int) -> float:
        losses = rankings[knob.layer].losses
        return max(losses[len(losses) - width - 1], LEAST_DIVERGENCE)

    rates = {
        (knob, width): value / loss(knob, width) for (knob, width), value in measured.items() if knob.group and width
    }
    removals = [value for (knob, option), value in measured.items() if option == REMOVED]
    error_rates = {probe[0]: value / _error(*probe) for probe, value in measured.items() if _error(*probe)}
    divergences = {}
    for knob in menu.knobs:
        own = sorted((width, rate) for (other, width), rate in rates.items() if other == knob)
        widths, own_rates = zip(*own or [(1, median(rates.values() or [1.0]))], strict=True)
        found = dict.fromkeys(knob.options, 0.0)
        for width in narrower.get(knob, ()):
            found[width] = loss(knob, width) * float(np.exp(np.interp(width, widths, np.log(own_rates))))
        if knob.block:
            removal = measured.get((knob, REMOVED), median(removals or [1.0]))
            found = {width: min(share, removal) for width, share in found.items()} | {REMOVED: removal}
        if knob.kind != "width":
            rate = _ROUNDING_DISCOUNT * (error_rates.get(knob) or median(error_rates.values() or [1.0]))
            floor = measured.get((knob, INT8), LEAST_DIVERGENCE) if knob.is_bits else 0.0
            found = {option: rate * _error(knob, option) + floor * (option != FLOAT_BITS) for option in knob.options}
        divergences[knob.name] = found
    return Sensitivities(divergences, len(measured) == len(probes))


def _error(knob: LayerChoice, option: int) -> float:
    """The share of a normal distribution's energy that the option loses, beyond what int8 does."""
    if knob.kind == "density":
        edge = NormalDist().inv_cdf(1 - option / DENSE / 2)
        return 1 - option / DENSE - 2 * edge * NormalDist().pdf(edge)
    return _ROUNDING_ERRORS.get(option, 0.0) if knob.kind != "width" else 0.0
