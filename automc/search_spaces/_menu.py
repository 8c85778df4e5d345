"""What may be chosen for a model, and how a point becomes a Policy."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from math import gcd
from typing import Any, Literal

from automc.config import SpaceConfig
from automc.core import FLOAT_BITS, INT8, Cost, Group, InputError, LayerPolicy, Point, Policy, Scheme, Structure
from automc.search_spaces._offer import DENSE, make_offer

REMOVED = 0
"""As a width: the block that holds these channels goes altogether."""

_MOST_STEPS = 8
# Convolution kernels, float and int8, work on 8 or 16 channels at a time. The latency table settles which.
_KERNEL_STEP = 8
# A small file should not be a slow one, and int8 kernels read channels in fours.
_INT8_STEP = 4

Kind = Literal["width", "bits", "activation_bits", "density"]


@dataclass(frozen=True)
class LayerChoice:
    """One choice. It sets a group's width, or removes a block, or both; or it sets how a layer is stored."""

    name: str
    layer: str
    options: tuple[int, ...]
    """From the most compressed to the least."""
    kind: Kind = "width"
    group: str | None = None
    block: str | None = None

    @property
    def is_bits(self) -> bool:
        return self.kind == "bits"

    def richness(self, option: int) -> int:
        """A trained layer can become a poorer one, and not a richer. Float and int8 train alike."""
        return min(option, INT8) if self.is_bits else option


@dataclass(frozen=True)
class Architecture:
    """The layers that a point leaves."""

    widths: dict[str, list[int]]
    """Inputs and outputs."""
    formats: dict[str, tuple[int, int, float]]
    """The bits, activation bits and sparsity of each layer that has a knob for any of them."""
    int8: set[str]
    removed_blocks: tuple[str, ...]


@dataclass(frozen=True)
class CompressionSpace:
    structure: Structure
    knobs: tuple[LayerChoice, ...]
    scheme: Scheme = field(default_factory=Scheme)
    activation_bits: int = INT8
    """Of a quantized layer, unless a knob says otherwise."""
    left_out: dict[str, str] = field(default_factory=dict)
    """The kinds of choice that cannot help the goal, each with the reason."""

    def fullest(self, int8: bool = False) -> Point:
        """Nothing pruned, and either as much or as little as may be in int8."""
        return {knob.name: max(knob.options, key=knob.richness) if int8 else knob.options[-1] for knob in self.knobs}

    def shape(self, point: Point) -> Architecture:
        """A knob that the point does not name leaves the model as it was."""
        groups, blocks = {}, []
        stored: dict[str, dict[str, int]] = {}
        for knob in self.knobs:
            if (value := point.get(knob.name)) is None:
                continue
            if knob.kind != "width":
                stored.setdefault(knob.layer, {})[knob.kind] = value
            elif knob.block and value == REMOVED:
                blocks.append(knob.block)
            elif knob.group:
                groups[knob.group] = value
        widths = self.structure.widths(groups)
        for block in blocks:
            for layer in self.structure.blocks[block].layers:
                del widths[layer]
        formats = {name: self._format(**values) for name, values in stored.items() if name in widths}
        int8 = {name for name, (_, activation_bits, _) in formats.items() if activation_bits != FLOAT_BITS}
        return Architecture(widths, formats, int8, tuple(blocks))

    def _format(self, bits: int = FLOAT_BITS, activation_bits: int = 0, density: int = DENSE) -> tuple[int, int, float]:
        activation_bits = FLOAT_BITS if bits == FLOAT_BITS else activation_bits or self.activation_bits
        return bits, activation_bits, (DENSE - density) / DENSE

    def canonical(self, point: Point) -> Point:
        """The same policy, in which a removed layer, should it come back, has the precision of most others."""
        shape = self.shape(point)
        usual = self.fullest(int8=2 * len(shape.int8) > len(shape.widths))
        gone = (knob for knob in self.knobs if knob.kind != "width" and knob.layer not in shape.widths)
        return point | {knob.name: usual[knob.name] for knob in gone}

    def policy(self, point: Point, overrides: Mapping[str, Any] | None = None) -> Policy:
        if overrides and not self.knobs and any(key.startswith("model.args.") for key in overrides):
            # Other arguments may build other layers than those that are known here.
            return Policy(overrides=dict(overrides))
        shape = self.shape(point)
        layers = {
            name: LayerPolicy(outputs, *shape.formats.get(name, ())) for name, (_, outputs) in shape.widths.items()
        }
        return Policy(layers=layers, removed_blocks=shape.removed_blocks, overrides=dict(overrides or {}))

    def nearest(self, policy: Policy) -> Point:
        """The point that is most like a policy from elsewhere."""
        point = self.fullest(int8=True)
        for knob in self.knobs:
            layer = policy.layers.get(knob.layer)
            if knob.block in policy.removed_blocks:
                point[knob.name] = REMOVED
            elif layer and (knob.kind != "width" or knob.group):
                wanted = {
                    "width": layer.channels / self.structure.groups[knob.group].unit if knob.group else 0,
                    "bits": layer.bits,
                    "activation_bits": layer.activation_bits,
                    "density": DENSE * (1 - layer.sparsity),
                }[knob.kind]
                point[knob.name] = min(filter(None, knob.options), key=lambda option: abs(option - wanted))
        return point


def build_menu(
    structure: Structure, space: SpaceConfig | None, scheme: Scheme, costs: Collection[Cost]
) -> CompressionSpace:
    """`costs` are those that the goal depends on."""
    if space is None:
        return CompressionSpace(structure, ())
    excluded = excluded_layers(structure, space.exclude)
    step = _KERNEL_STEP if "latency_ms" in costs else _INT8_STEP if "size_bytes" in costs else 1
    knobs = {
        name: LayerChoice(f"{name}.channels", name, _widths(group, step // gcd(step, group.unit)), group=name)
        for name, group in structure.groups.items()
        if space.channels and excluded.isdisjoint(group.producers)
    }
    for block in structure.blocks.values() if space.blocks else ():
        if excluded.isdisjoint(block.layers):
            inner = (name for name in block.layers if name in knobs and _lies_within(structure, name, block.layers))
            name = next(inner, block.layers[0] if block.layers[0] not in knobs else block.name)
            knob = knobs.get(name) or LayerChoice(f"{block.name}.kept", block.layers[0], (1,))
            knobs[name] = replace(knob, options=(REMOVED, *knob.options), block=block.name)

    offer = make_offer(space, scheme, costs)
    quantizes = offer.bits != (FLOAT_BITS,)
    storage: dict[Kind, tuple[int, ...]] = {
        "bits": offer.bits if quantizes else (),
        "activation_bits": offer.activation_bits if quantizes and len(offer.activation_bits) > 1 else (),
        "density": offer.densities if offer.densities != (DENSE,) else (),
    }
    ordered = []
    for name in structure.layers:
        ordered += [knob for knob in knobs.values() if knob.layer == name and len(knob.options) > 1]
        if name not in excluded:
            ordered += [
                LayerChoice(f"{name}.{kind}", name, options, kind) for kind, options in storage.items() if options
            ]
    return CompressionSpace(structure, tuple(ordered), scheme, offer.activation_bits[-1], offer.left_out)


def _lies_within(structure: Structure, name: str, layers: Iterable[str]) -> bool:
    group = structure.groups[name]
    return {*group.producers, *group.readers} <= set(layers)


def excluded_layers(structure: Structure, patterns: Iterable[str]) -> set[str]:
    """A pattern names layers, or modules and so all the layers inside them."""
    excluded = set()
    for pattern in patterns:
        found = {name for name in structure.layers if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            examples = ", ".join(list(structure.layers)[:3])
            raise InputError(f"space.exclude: {pattern!r} matches no layer. Layers have names such as {examples}")
        excluded |= found
    return excluded


def _widths(group: Group, smallest_step: int) -> tuple[int, ...]:
    """Even steps of a power of two, and below the first of them a few halvings, for layers that are far too wide."""
    width = group.width
    step = max(smallest_step, 1 << (-(-width // _MOST_STEPS) - 1).bit_length())
    halvings = (step >> times for times in (1, 2) if step >> times >= max(smallest_step, 4))
    return tuple(each for each in sorted({*halvings, *range(step, width, step), width}) if each >= group.narrowest)
