"""The compression space of one model, and how a point in it becomes a Policy."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from automc.core import FLOAT_BITS, INT8, InputError, LayerPolicy, Point, Policy, Scheme, Structure, has_model_args
from automc.search_spaces._choices import (
    DENSE,
    WHOLE,
    CompressionChoice,
    Edits,
    FactorsChoice,
    FormatChoice,
    WidthChoice,
)

_FEW_BITS = 3


@dataclass(frozen=True)
class Architecture:
    """The layers that a point leaves."""

    widths: dict[str, list[int]]
    """Inputs and outputs."""
    formats: dict[str, tuple[int, int, float]]
    """The bits, activation bits and sparsity of each layer that has a choice of any of them."""
    int8: set[str]
    edits: Edits
    ranks: dict[str, int] = field(default_factory=dict)
    """Of the factorised layers."""

    @property
    def is_quantized(self) -> bool:
        return self.edits.quantizes_others or any(bits <= INT8 for bits, _, _ in self.formats.values())


@dataclass(frozen=True)
class CompressionSpace:
    """Every choice that the compression methods offer for a model."""

    structure: Structure
    choices: tuple[CompressionChoice, ...]
    scheme: Scheme = field(default_factory=Scheme)
    left_out: dict[str, str] = field(default_factory=dict)
    """The kinds of choice that cannot help the goal, each with the reason."""
    other_weights: dict[str, int] = field(default_factory=dict)
    """The weights in each module that is no layer, such as a table. They are int8 wherever any layer is quantized."""

    @cached_property
    def widths(self) -> list[WidthChoice]:
        return [choice for choice in self.choices if isinstance(choice, WidthChoice)]

    @cached_property
    def formats(self) -> list[FormatChoice]:
        return [choice for choice in self.choices if isinstance(choice, FormatChoice)]

    @cached_property
    def factors(self) -> list[FactorsChoice]:
        return [choice for choice in self.choices if isinstance(choice, FactorsChoice)]

    @cached_property
    def settings(self) -> list[CompressionChoice]:
        """The choices that concern the whole model."""
        return [choice for choice in self.choices if not isinstance(choice, WidthChoice | FormatChoice)]

    @cached_property
    def _shares_of_the_weights(self) -> dict[str, float]:
        """For each choice that offers few bits, its layer's."""
        weights = {name: layer.weights(layer.inputs, layer.outputs) for name, layer in self.structure.layers.items()}
        offering = (each for each in self.formats if each.attribute == "bits" and each.options[0] <= _FEW_BITS)
        total = sum(weights.values())
        return {choice.name: weights[choice.layer] / total for choice in offering}

    @property
    def offers_few_bits(self) -> bool:
        return bool(self._shares_of_the_weights)

    def share_in_few_bits(self, point: Point) -> float:
        """The share of the original's weights whose layers a point stores in 2 or 3 bits."""
        return sum(share for name, share in self._shares_of_the_weights.items() if point.get(name, INT8) <= _FEW_BITS)

    def unpruned(self, int8: bool = False) -> Point:
        """The point that prunes nothing, with either as much or as little as may be in int8."""
        return {choice.name: choice.in_int8 if int8 else choice.uncompressed for choice in self.choices}

    def plain_int8(self) -> Point | None:
        """Post-training int8 of the whole model, and nothing else. None if the space has no such point."""
        point = self.unpruned(int8=True)
        architecture = self.architecture(point)
        is_plain = set(architecture.formats.values()) <= {(INT8, INT8, 0.0)}
        return point if architecture.is_quantized and is_plain else None

    def architecture(self, point: Point) -> Architecture:
        """A choice that the point does not name leaves the model as it was."""
        edits = Edits()
        for choice in self.choices:
            if choice.name in point:
                choice.write(point[choice.name], edits)
        widths = self.structure.widths(edits.widths)
        for block in edits.removed_blocks:
            for layer in self.structure.blocks[block].layers:
                del widths[layer]
        formats = {name: _format(**values) for name, values in edits.formats.items() if name in widths}
        int8 = {name for name, (_, activation_bits, _) in formats.items() if activation_bits != FLOAT_BITS}
        ranks = {name: self._rank(name, widths, percent) for name, percent in edits.factors.items() if name in widths}
        return Architecture(widths, formats, int8, edits, ranks)

    def canonical(self, point: Point) -> Point:
        """A point of the same policy in which a removed layer, should it come back, has the usual precision."""
        architecture = self.architecture(point)
        usual = self.unpruned(int8=2 * len(architecture.int8) > len(architecture.widths))
        gone = (choice.name for choice in self.formats if choice.layer not in architecture.widths)
        return point | {name: usual[name] for name in gone}

    def policy(self, point: Point, overrides: Mapping[str, Any] | None = None) -> Policy:
        if overrides and not self.choices and has_model_args(overrides):
            # Other arguments may build other layers than those that are known here.
            return Policy(overrides=dict(overrides))
        architecture = self.architecture(point)
        edits, layers = architecture.edits, {}
        for name, (_, outputs) in architecture.widths.items():
            bits, activation_bits, sparsity = architecture.formats.get(name, _format())
            layers[name] = LayerPolicy(outputs, bits, activation_bits, sparsity, rank=architecture.ranks.get(name))
        return Policy(
            layers=layers,
            removed_blocks=tuple(edits.removed_blocks),
            overrides=dict(overrides or {}) | edits.overrides,
            settings=edits.settings,
            other_int8=tuple(self.other_weights) if architecture.is_quantized else (),
        )

    def nearest(self, policy: Policy) -> Point:
        """The point that is most like a policy from elsewhere."""
        stated = {choice.name: choice.read(policy) for choice in self.choices}
        point = self.unpruned(int8=True) | {name: option for name, option in stated.items() if option is not None}
        widths, ranks = self.architecture(point).widths, policy.ranks
        for choice in self.factors:
            if choice.layer in ranks and choice.layer in widths:
                wanted = ranks[choice.layer]
                gaps = {each: abs(self._rank(choice.layer, widths, each) - wanted) for each in choice.options[:-1]}
                point[choice.name] = min(gaps, key=gaps.__getitem__)
        return point

    def _rank(self, layer: str, widths: Mapping[str, list[int]], percent: int) -> int:
        inputs, outputs = widths[layer]
        return self.structure.layers[layer].rank_for(inputs, outputs, percent / WHOLE)


def _format(bits: int = FLOAT_BITS, activation_bits: int = FLOAT_BITS, density: int = DENSE) -> tuple[int, int, float]:
    return bits, FLOAT_BITS if bits > INT8 else activation_bits, (DENSE - density) / DENSE


def excluded_layers(names: Collection[str], patterns: Iterable[str]) -> set[str]:
    """The layers that `space.exclude` names. A pattern names layers, or modules and so all the layers inside them."""
    excluded = set()
    for pattern in patterns:
        found = {name for name in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
        if not found:
            examples = ", ".join(list(names)[:3])
            raise InputError(f"space.exclude: {pattern!r} matches no layer. Layers have names such as {examples}")
        excluded |= found
    return excluded
