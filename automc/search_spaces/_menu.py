"""What may be chosen for a model, and how a point becomes a Policy."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

from automc.config import SpaceConfig
from automc.core import FLOAT_BITS, Cost, InputError, LayerPolicy, Point, Policy
from automc.graph import Structure

REMOVED = 0
"""As a width: the block that holds these channels goes altogether."""
INT8 = 8

_MOST_STEPS = 8
# Convolution kernels, float and int8, work on 8 or 16 channels at a time. The latency table settles which.
_KERNEL_STEP = 8


@dataclass(frozen=True)
class Knob:
    """One choice. It sets a group's width, or removes a block, or both; or it sets a layer's bits."""

    name: str
    layer: str
    options: tuple[int, ...]
    """From the most compressed to the least."""
    is_bits: bool = False
    group: str | None = None
    block: str | None = None


@dataclass(frozen=True)
class Shape:
    """The layers that a point leaves."""

    widths: dict[str, list[int]]
    """Inputs and outputs."""
    int8: set[str]
    removed_blocks: tuple[str, ...]


@dataclass(frozen=True)
class Menu:
    structure: Structure
    knobs: tuple[Knob, ...]

    def fullest(self, int8: bool = False) -> Point:
        """Nothing pruned, and either as much or as little as may be in int8."""
        return {knob.name: knob.options[0 if int8 and knob.is_bits else -1] for knob in self.knobs}

    def shape(self, point: Point) -> Shape:
        """A knob that the point does not name leaves the model as it was."""
        groups, blocks, int8 = {}, [], set()
        for knob in self.knobs:
            value = point.get(knob.name)
            if knob.is_bits:
                if value == INT8:
                    int8.add(knob.layer)
            elif knob.block and value == REMOVED:
                blocks.append(knob.block)
            elif knob.group and value:
                groups[knob.group] = value
        widths = self.structure.widths(groups)
        for block in blocks:
            for layer in self.structure.blocks[block].layers:
                del widths[layer]
        return Shape(widths, int8 & widths.keys(), tuple(blocks))

    def canonical(self, point: Point) -> Point:
        """The same policy, in which a removed layer, should it come back, has the precision of most others."""
        shape = self.shape(point)
        usual = self.fullest(int8=2 * len(shape.int8) > len(shape.widths))
        return point | {
            knob.name: usual[knob.name] for knob in self.knobs if knob.is_bits and knob.layer not in shape.widths
        }

    def policy(self, point: Point, overrides: Mapping[str, Any] | None = None) -> Policy:
        shape = self.shape(point)
        layers = {
            name: LayerPolicy(outputs, *[INT8 if name in shape.int8 else FLOAT_BITS] * 2)
            for name, (_, outputs) in shape.widths.items()
        }
        return Policy(layers=layers, removed_blocks=shape.removed_blocks, overrides=dict(overrides or {}))

    def nearest(self, policy: Policy) -> Point:
        """The point that is most like a policy from elsewhere."""
        point = self.fullest(int8=True)
        for knob in self.knobs:
            layer = policy.layers.get(knob.layer)
            if knob.block in policy.removed_blocks:
                point[knob.name] = REMOVED
            elif layer and (knob.is_bits or knob.group):
                wanted = layer.bits if knob.is_bits else layer.channels
                point[knob.name] = min(filter(None, knob.options), key=lambda option: abs(option - wanted))
        return point


def build_menu(structure: Structure, space: SpaceConfig | None, costs: Collection[Cost]) -> Menu:
    """`costs` are those that the goal depends on."""
    if space is None:
        return Menu(structure, ())
    excluded = _excluded(structure, space.exclude)
    step = _KERNEL_STEP if "latency_ms" in costs else 1
    knobs = {
        name: Knob(f"{name}.channels", name, _widths(group.width, step), group=name)
        for name, group in structure.groups.items()
        if space.channels and excluded.isdisjoint(group.producers)
    }
    for block in structure.blocks.values() if space.blocks else ():
        if excluded.isdisjoint(block.layers):
            inner = (name for name in block.layers if name in knobs and _lies_within(structure, name, block.layers))
            name = next(inner, block.layers[0] if block.layers[0] not in knobs else block.name)
            knob = knobs.get(name) or Knob(f"{block.name}.kept", block.layers[0], (1,))
            knobs[name] = replace(knob, options=(REMOVED, *knob.options), block=block.name)

    ordered, bits = [], _bits(space, costs)
    for name in structure.layers:
        ordered += [knob for knob in knobs.values() if knob.layer == name and len(knob.options) > 1]
        if INT8 in bits and name not in excluded:
            ordered.append(Knob(f"{name}.bits", name, bits, is_bits=True))
    return Menu(structure, tuple(ordered))


def _lies_within(structure: Structure, name: str, layers: Iterable[str]) -> bool:
    group = structure.groups[name]
    return {*group.producers, *group.readers} <= set(layers)


def _excluded(structure: Structure, patterns: Iterable[str]) -> set[str]:
    """A pattern names layers, or modules and so all the layers inside them."""
    excluded = set()
    for pattern in patterns:
        found = {name for name in structure.layers if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            examples = ", ".join(list(structure.layers)[:3])
            raise InputError(f"space.exclude: {pattern!r} matches no layer. Layers have names such as {examples}")
        excluded |= found
    return excluded


def _bits(space: SpaceConfig, costs: Collection[Cost]) -> tuple[int, ...]:
    bits = tuple(sorted(set(space.bits) & set(space.activation_bits)))
    if not bits:
        raise InputError("space.bits and space.activation_bits must share a value: a layer is either int8 or float")
    asked = {"bits", "activation_bits"} & space.model_fields_set
    return bits if asked or {"latency_ms", "size_bytes"} & set(costs) else (FLOAT_BITS,)


def _widths(width: int, smallest_step: int) -> tuple[int, ...]:
    """Even steps of a power of two, and below the first of them a few halvings, for layers that are far too wide."""
    step = max(smallest_step, 1 << (-(-width // _MOST_STEPS) - 1).bit_length())
    halvings = (step >> times for times in (1, 2) if step >> times >= max(smallest_step, 4))
    return tuple(sorted({*halvings, *range(step, width, step), width}))
