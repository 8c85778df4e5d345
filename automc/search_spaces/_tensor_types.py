"""The space of a language model: a ggml type for each matrix, and the blocks that may go."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod

from automc.config import SpaceConfig
from automc.core import (
    F16,
    FLOAT16,
    GGML_TYPES,
    INT8,
    ApplyRequest,
    DecoderLayout,
    InputError,
    LayerPolicy,
    Policy,
    block_name,
    block_of,
)
from automc.search_spaces._requested import check_names
from automc.search_spaces._space import excluded_layers

TensorTypes = dict[str, str]
"""A type for each matrix that stays, by its module's name."""

# For a number of bits, the first of these that has as many and that a row's length allows.
_USUAL = "Q2_K", "Q3_K", "Q4_K", "IQ4_NL", "Q5_K", "Q5_0", "Q6_K", "Q8_0", F16
# Each of these takes no fewer bytes than the others, and is less exact. It may be faster.
_DOMINATED_BY = {"Q4_0": "IQ4_NL", "IQ4_NL": "Q4_K", "Q5_0": "Q5_K"}
_ALIGNMENT = 32


def types_of(policy: Policy) -> TensorTypes:
    return {name: layer.type for name, layer in policy.layers.items() if layer.type}


@dataclass(frozen=True)
class TypeSpace:
    """What may be chosen."""

    layout: DecoderLayout
    options: dict[str, tuple[str, ...]]
    """Each matrix's types, from the smallest."""
    removable: tuple[int, ...]
    left_float: dict[str, str]

    @classmethod
    def of(cls, layout: DecoderLayout, config: SpaceConfig) -> "TypeSpace":
        excluded, options, left_float = excluded_layers(layout.matrices, config.exclude), {}, {}
        bits = range(INT8 + 1) if config.bits == "auto" else [min(each, FLOAT16) for each in config.bits]
        for name, (_, columns) in layout.matrices.items():
            fitting = [each for each in GGML_TYPES.values() if each.fits(columns)]
            if name in excluded:
                left_float[name] = "space.exclude names it"
            elif len(fitting) == 1:
                left_float[name] = f"ggml's blocks of 32 do not divide its rows of {columns}"
            allowed = tuple(each.name for each in fitting if each.bits in bits)
            options[name] = (F16,) if name in left_float else allowed or (_usual(min(bits), columns),)
        if all(each == (F16,) for each in options.values()):
            reason = next(iter(left_float.values()), "space.bits allows only floats")
            raise InputError(f"Nothing in this model can be quantized: {reason}")
        kept = {block_of(name) for name in excluded}
        removable = tuple(index for index in range(layout.blocks) if config.blocks and index not in kept)
        return cls(layout, options, removable, left_float)

    def untouched(self) -> TensorTypes:
        return dict.fromkeys(self.options, F16)

    def removed(self, types: Collection[str]) -> frozenset[int]:
        return frozenset(range(self.layout.blocks)) - {block_of(name) for name in types}

    def bytes_of(self, name: str, type_name: str) -> int:
        rows, columns = self.layout.matrices[name]
        return -(-rows * GGML_TYPES[type_name].row_bytes(columns) // _ALIGNMENT) * _ALIGNMENT

    def policy(self, types: Mapping[str, str]) -> Policy:
        layers = {}
        for name, (rows, _) in self.layout.matrices.items():
            if name in types:
                # llama.cpp rounds a quantized layer's input to 8 bits, and any other's to 16.
                inputs = FLOAT16 if types[name] == F16 else INT8
                layers[name] = LayerPolicy(rows, GGML_TYPES[types[name]].bits, inputs, type=types[name])
        return Policy(layers=layers, removed_blocks=tuple(map(block_name, sorted(self.removed(types)))))

    def requested(self, request: ApplyRequest) -> TensorTypes:
        """What `apply` was asked for. A matrix that is not named stays F16."""
        given, blocks = request.policy, [block_name(index) for index in range(self.layout.blocks)]
        if request.prune or request.sparsity or given.settings or given.overrides:
            raise InputError("A language model takes --bits, or a policy's types and removed_blocks, and nothing else")
        check_names("layer", given.layers, self.options)
        check_names("removable block", given.removed_blocks, blocks)
        if set(given.removed_blocks) == set(blocks):
            raise InputError("The policy removes every block")
        removed, types = {blocks.index(name) for name in given.removed_blocks}, {}
        for name, (rows, columns) in self.layout.matrices.items():
            layer = given.layers.get(name, LayerPolicy(rows))
            if layer.channels != rows or layer.sparsity or layer.rank:
                raise InputError(
                    f"The policy for {name} is wrong: it keeps all its {rows} channels, with no zeros or rank"
                )
            if layer.type and not (layer.type in GGML_TYPES and GGML_TYPES[layer.type].fits(columns)):
                fitting = ", ".join(each.name for each in GGML_TYPES.values() if each.fits(columns))
                raise InputError(f"The policy for {name} is wrong: rows of {columns} take {fitting}, not {layer.type}")
            if block_of(name) in removed:
                continue
            if request.bits is None:
                types[name] = layer.type or _usual(layer.bits, columns)
            else:
                types[name] = F16 if name in self.left_float else _usual(request.bits, columns)
        return types

    def nearest(self, policy: Policy) -> TensorTypes:
        """The types that are most like those of a policy from elsewhere."""
        given, types = types_of(policy), {}
        removed = {index for index in self.removable if block_name(index) in policy.removed_blocks}
        for name, options in self.options.items():
            wanted = GGML_TYPES.get(given.get(name, F16), GGML_TYPES[F16])
            if block_of(name) not in removed:
                gaps = {each: abs(GGML_TYPES[each].bits_per_weight - wanted.bits_per_weight) for each in options}
                types[name] = wanted.name if wanted.name in options else min(gaps, key=gaps.__getitem__)
        return types

    def shortlist(self, name: str, count: int, bits: float, for_speed: bool) -> tuple[str, ...]:
        """The `count` types of a matrix that are most worth making, for a file of about `bits` bits a weight.

        The first lies below that, the second has more bits, and the third is the most exact, for a tight bound.
        """
        options = self.options[name]

        def distance(type_name: str) -> tuple[bool, float]:
            is_dominated = _DOMINATED_BY.get(type_name) in options and not for_speed
            return is_dominated, abs(GGML_TYPES[type_name].bits_per_weight - bits)

        by_distance = sorted(options, key=distance)
        below = [each for each in by_distance if GGML_TYPES[each].bits_per_weight <= bits]
        above = [each for each in by_distance if not below or GGML_TYPES[each].bits > GGML_TYPES[below[0]].bits]
        chosen = list(dict.fromkeys([*below[:1], *above[:1], options[-1], *by_distance]))[:count]
        return tuple(each for each in options if each in chosen)

    def weights(self) -> int:
        return sum(map(prod, self.layout.matrices.values()))


def _usual(bits: int, columns: int) -> str:
    fitting = (name for name in _USUAL if GGML_TYPES[name].fits(columns))
    return next(name for name in fitting if GGML_TYPES[name].bits >= min(bits, FLOAT16))
