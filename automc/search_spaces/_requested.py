"""Turns what a user asks to have applied into a whole Policy, or says why the model cannot take it."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from difflib import get_close_matches

from automc.config import SpaceConfig
from automc.core import (
    FLOAT16,
    FLOAT_BITS,
    INT8,
    ApplyRequest,
    Group,
    InputError,
    Layer,
    LayerPolicy,
    Policy,
    Scheme,
    Structure,
)
from automc.search_spaces._space import excluded_layers


def requested_policy(
    request: ApplyRequest, structure: Structure, others: Collection[str], space: SpaceConfig, scheme: Scheme
) -> Policy:
    """The policy that a request to `apply` asks for. `others` are the modules that can be int8 and are no layers."""
    given, excluded = request.policy, excluded_layers([*structure.layers, *others], space.exclude)
    check_names("module that can be int8", given.other_int8, others)
    check_names("layer", given.layers, structure.layers)
    check_names("removable block", given.removed_blocks, structure.blocks)
    gone = {layer for name in given.removed_blocks for layer in structure.blocks[name].layers}
    groups = {}
    for name, group in structure.groups.items():
        if request.prune is None:
            groups[name] = min(max(structure.width_in(given, name), group.narrowest), group.width)
        elif excluded.isdisjoint(group.producers) and not _is_transformer_width(structure, group):
            groups[name] = max(round(group.width * (1 - request.prune)), group.narrowest)

    layers = {}
    for name, (inputs, outputs) in structure.widths(groups).items():
        layer = given.layers.get(name, LayerPolicy(outputs))
        if request.prune is None and layer.channels != outputs and name not in gone:
            reason = structure.left_whole.get(name, "it cannot grow, and it shares its channels with other layers")
            raise InputError(f"The policy gives {name} {layer.channels} channels, but it must have {outputs}: {reason}")
        layer = replace(layer, channels=outputs)
        if request.bits is not None and name not in excluded:
            narrowest = INT8 if space.activation_bits == "auto" else space.activation_bits[0]
            layer = replace(layer, bits=request.bits, activation_bits=FLOAT_BITS if request.bits > INT8 else narrowest)
        if request.sparsity is not None and name not in excluded:
            layer = replace(layer, sparsity=request.sparsity)
        _check_storage(name, layer, scheme)
        if layer.rank is not None:
            layer = replace(layer, rank=_rank(request, structure.layers[name], inputs, layer))
        if structure.layers[name].transposed:  # It is plain int8 or float.
            layer = LayerPolicy(outputs, layer.bits) if layer.bits > INT8 else LayerPolicy(outputs, INT8, INT8)
        if name not in gone:
            layers[name] = layer
    if request.bits is not None:
        quantized = [name for name in others if name not in excluded and request.bits <= INT8]
        given = replace(given, other_int8=tuple(quantized))
    return replace(given, layers=layers, removed_blocks=tuple(dict.fromkeys(given.removed_blocks)))


def _rank(request: ApplyRequest, whole: Layer, inputs: int, layer: LayerPolicy) -> int | None:
    """A factorised layer's rank. It has none where `--prune` leaves so few channels that factors save nothing."""
    assert layer.rank is not None
    wrong = f"The policy for {whole.name} is wrong:"
    if not whole.can_factorise:
        raise InputError(f"{wrong} only a 2-D convolution with overlapping windows and no groups can have a rank")
    if request.prune and whole.macs(inputs, layer.channels, layer.rank) > whole.macs(inputs, layer.channels):
        return None
    most = whole.full_rank(inputs, layer.channels)
    if not 1 <= layer.rank <= most:
        raise InputError(f"{wrong} its rank must be from 1 to {most}")
    return layer.rank


def _is_transformer_width(structure: Structure, group: Group) -> bool:
    """Whether a group is a transformer's residual stream.

    Such a group loses far more by a given share than heads and feed-forward layers do.
    """
    producers = [structure.layers[name] for name in group.producers]
    is_stream = group.normalised and sum(layer.over_sequence for layer in producers) > 1
    return is_stream and not any(layer.depthwise for layer in producers)


def check_names(kind: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            nearest = "".join(f" Did you mean {each!r}?" for each in get_close_matches(name, known, 1))
            raise InputError(f"The policy names {name!r}, which is not a {kind} of this model.{nearest}")


def _check_storage(name: str, layer: LayerPolicy, scheme: Scheme) -> None:
    rules = {
        "only a language model's layers have a type": layer.type is None,
        "bits must be 2 to 8, 16 or 32": layer.bits in (*range(2, 9), FLOAT16, FLOAT_BITS),
        "activation_bits must be 4 to 8, or 32": layer.activation_bits in (*range(4, 9), FLOAT_BITS),
        "a layer with float weights has a float input": layer.bits <= INT8 or layer.activation_bits == FLOAT_BITS,
        "sparsity must be from 0 to 0.99": 0 <= layer.sparsity <= 0.99,
        "with methods.sparsity=2:4, sparsity must be 0 or 0.5": scheme.sparsity != "2:4" or layer.sparsity in (0, 0.5),
    }
    for rule, holds in rules.items():
        if not holds:
            raise InputError(f"The policy for {name} is wrong: {rule}")
