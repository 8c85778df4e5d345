from collections.abc import Sequence
from dataclasses import replace
from math import ceil, gcd
from statistics import median

import numpy as np

from automc.core import LEAST_DIVERGENCE, Block, Group, Structure
from automc.policies.methods._method import UNMEASURED, CompressionMethod, Measured, MethodContext, Probe
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.search_spaces import REMOVED, Prices, WidthChoice
from automc.tasks import SentenceEmbedding

_MOST_STEPS = 8
# Convolution kernels, float and int8, work on 8 or 16 channels at a time. The latency table settles which.
_KERNEL_STEP = 8
# A small file should not be a slow one, and int8 kernels read channels in fours.
_INT8_STEP = 4


class ChannelPruning(CompressionMethod[WidthChoice]):
    """Structured pruning: narrows groups of coupled channels, and removes residual blocks."""

    def choices(self, context: MethodContext) -> list[WidthChoice]:
        structure, step = context.structure, 1
        if "latency_ms" in context.costs:
            step = _KERNEL_STEP
        elif "size_bytes" in context.costs:
            step = _INT8_STEP
        # An MLP often ends at a small share of its width, where even steps would each halve it.
        finer = structure.is_mlp and context.space_version >= 2
        choices = {
            name: WidthChoice(
                f"{name}.channels", _widths(group, step, finer), name, group=name, units=structure.units(name)
            )
            for name, group in structure.groups.items()
            if context.space.channels and context.excluded.isdisjoint(group.producers)
        }
        keeps_attention = isinstance(context.task, SentenceEmbedding) and context.space_version >= 3
        for block in structure.blocks.values():
            if not context.space.blocks or not context.excluded.isdisjoint(block.layers):
                continue
            if keeps_attention and _has_heads(structure, block):
                context.left_out["removing attention"] = "a sentence encoder's validation score understates the harm"
                continue
            # Removal is the narrowest option of a group that lies inside the block, if there is one.
            inner = [name for name in block.layers if name in choices and _lies_within(structure, name, block)]
            if inner:
                choice = choices[inner[0]]
                choices[inner[0]] = replace(choice, options=(REMOVED, *choice.options), block=block.name)
            else:
                name = f"{block.name}.kept"
                choices[name] = WidthChoice(name, (REMOVED, 1), block.layers[0], block=block.name)
        return [choice for choice in choices.values() if len(choice.options) > 1]

    def probes(self, choices: Sequence[WidthChoice]) -> list[Probe]:
        """Each block's removal, and each group's middle and narrowest widths."""
        probes = [Probe(0, choice, REMOVED) for choice in choices if choice.block]
        for choice in choices:
            if widths := choice.narrower:
                probes.append(Probe(1, choice, widths[len(widths) // 2]))
            if len(widths) > 1:
                probes.append(Probe(4, choice, widths[0]))
        return probes

    def measure(self, choice: WidthChoice, option: int, meter: SensitivityMeter) -> float:
        if option != REMOVED and meter.rankings[choice.layer].predicts_divergence:
            return _ranking_loss(meter, choice, option)
        return super().measure(choice, option, meter)

    def sensitivities(self, choices: Sequence[WidthChoice], measured: Measured, meter: SensitivityMeter) -> Prices:
        """The other widths follow the ranking's own measure of loss, through the measured ones."""
        rates = {
            choice.name: {
                width: measured[choice.name, width] / _ranking_loss(meter, choice, width)
                for width in choice.narrower
                if (choice.name, width) in measured
            }
            for choice in choices
        }
        removals = [measured[choice.name, REMOVED] for choice in choices if (choice.name, REMOVED) in measured]
        usual_rate = median([rate for own in rates.values() for rate in own.values()] or [UNMEASURED])
        usual_removal = median(removals or [UNMEASURED])

        found = {}
        for choice in choices:
            known, own = rates[choice.name] or {1: usual_rate}, dict.fromkeys(choice.options, 0.0)
            for width in choice.narrower:
                log_rate = np.interp(width, list(known), np.log(list(known.values())))
                own[width] = _ranking_loss(meter, choice, width) * float(np.exp(log_rate))
            if choice.block:
                removal = measured.get((choice.name, REMOVED), usual_removal)
                own = {width: min(divergence, removal) for width, divergence in own.items()} | {REMOVED: removal}
            found[choice.name] = own
        return found


def _ranking_loss(meter: SensitivityMeter, choice: WidthChoice, width: int) -> float:
    losses = meter.rankings[choice.layer].losses
    return max(losses[len(losses) - width - 1], LEAST_DIVERGENCE)


def _lies_within(structure: Structure, name: str, block: Block) -> bool:
    group = structure.groups[name]
    return {*group.producers, *group.readers} <= set(block.layers)


def _has_heads(structure: Structure, block: Block) -> bool:
    # A gated feed-forward layer may have a unit of two.
    groups = (name for name in block.layers if name in structure.groups and _lies_within(structure, name, block))
    return any(structure.groups[name].unit > 2 for name in groups)


def _widths(group: Group, channel_step: int, finer: bool) -> tuple[int, ...]:
    """The widths that a group may take.

    Even steps of a power of two, and below the first of them a few halvings, for layers that are far too wide.
    With `finer`, a width lies between any two of which one is twice the other.
    """
    smallest_step = channel_step // gcd(channel_step, group.unit)
    step = max(smallest_step, 1 << (ceil(group.width / _MOST_STEPS) - 1).bit_length())
    halvings = [width for width in (step // 2, step // 4) if width >= max(smallest_step, 4)]
    widths = {*halvings, *range(step, group.width, step), group.width}
    if finer:
        halfway = (3 * width // 2 for width in widths if 2 * width in widths and width <= step)
        widths |= {width for width in halfway if width % smallest_step == 0}
    return tuple(sorted(width for width in widths if width >= group.narrowest))
