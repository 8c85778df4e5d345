"""Measures how far each choice, made alone, moves the model's outputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from automc.core import LEAST_DIVERGENCE
from automc.models import forward
from automc.policies import Pruner, Ranking, outputs_with_int8
from automc.search_spaces._menu import INT8, REMOVED, Knob, Menu
from automc.tasks import Task

# The original is all but certain of its training examples, so its plain predictions hardly move. Softened ones do.
_TEMPERATURE = 4.0
# Rounding noise is alike in every example, so few will do.
_EXAMPLES_FOR_BITS = 16


@dataclass(frozen=True)
class Sensitivities:
    divergences: dict[str, dict[int, float]]
    """By knob and option."""
    complete: bool
    """False if time ran out, and some were inferred from the others."""


def measure_sensitivities(
    menu: Menu,
    model: nn.Module,
    pruner: Pruner,
    rankings: Mapping[str, Ranking],
    task: Task,
    sample: Any,
    out_of_time: Callable[[], bool],
) -> Sensitivities:
    """Tries each block's removal, each layer in int8, and two widths of each group.

    The other widths follow the ranking's own measure of loss, through the measured ones.
    """
    few = tree_map(lambda tensor: tensor[:_EXAMPLES_FOR_BITS], sample)
    few_outputs = [output.detach() for output in forward(model, few)]

    def divergence(knob: Knob, option: int) -> float:
        outputs: tuple[list[Tensor], list[Tensor]]
        if knob.is_bits:
            outputs = outputs_with_int8(model, knob.layer, few), few_outputs
        else:
            outputs = pruner.apply(menu.policy({knob.name: option}), rankings, local=True).outputs, pruner.outputs
        return max(float(task.divergence(*outputs, _TEMPERATURE).nan_to_num(100.0)) / _TEMPERATURE, LEAST_DIVERGENCE)

    narrower = {knob: [width for width in knob.options[:-1] if width] for knob in menu.knobs if knob.group}
    probes = [(knob, REMOVED) for knob in menu.knobs if knob.block]
    probes += [(knob, widths[len(widths) // 2]) for knob, widths in narrower.items() if widths]
    probes += [(knob, INT8) for knob in menu.knobs if knob.is_bits]
    probes += [(knob, widths[0]) for knob, widths in narrower.items() if len(widths) > 1]
    measured = {probe: divergence(*probe) for probe in probes if not out_of_time()}

    def loss(knob: Knob, width: int) -> float:
        losses = rankings[knob.layer].losses
        return max(losses[len(losses) - width - 1], LEAST_DIVERGENCE)

    rates = {
        (knob, width): value / loss(knob, width) for (knob, width), value in measured.items() if knob.group and width
    }
    removals = [value for (knob, option), value in measured.items() if option == REMOVED]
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
        if knob.is_bits:
            found[INT8] = measured.get((knob, INT8), LEAST_DIVERGENCE)
        divergences[knob.name] = found
    return Sensitivities(divergences, len(measured) == len(probes))
