"""What each of the best model's choices saves and risks, by the surrogates, for the report."""

from automc.core import FLOAT_BITS, INT8, ChoiceEffect, Cost, Policy, block_name, block_of
from automc.engine.planning import ModelProfile, TypeProfile
from automc.search_spaces import (
    DENSE,
    REMOVED,
    CompressionChoice,
    CompressionSpace,
    FormatChoice,
    WidthChoice,
    types_of,
)


def choice_effects(profile: ModelProfile, policy: Policy, cost: Cost) -> tuple[ChoiceEffect, ...]:
    """The predicted effects of the choices that the policy takes, and of the next ones that it leaves."""
    space, effects = profile.space, []
    point = space.nearest(policy)
    own_cost = profile.costs(point, cost)
    for choice in space.choices:
        chosen = point[choice.name]
        for option in _worth_explaining(choice, chosen, profile.useless):
            taken = option == chosen
            change, layers = _describe(choice, option, space)
            removes = taken and isinstance(choice, WidthChoice) and option == REMOVED
            if not removes and layers:
                # A removed layer is explained by its block's removal alone.
                layers = tuple(name for name in layers if name in policy.layers)
                if not layers:
                    continue
            if taken:
                saving = profile.costs(point | {choice.name: choice.uncompressed}, cost) - own_cost
            else:
                saving = own_cost - profile.costs(point | {choice.name: option}, cost)
            sensitivity = profile.divergence.sensitivities.get(choice.name, {}).get(option, 0.0)
            effects.append(ChoiceEffect(layers, change, taken, cost, saving, sensitivity))
    return tuple(effects)


def type_effects(profile: TypeProfile, policy: Policy, cost: Cost) -> tuple[ChoiceEffect, ...]:
    """The effect of each matrix's type in a language model, against the next costlier and the next cheaper one."""
    types, effects = types_of(policy), []
    for name, own in types.items():
        values = profile.sensitivities[name]
        prices = {each: profile.price(name, each, cost) for each in values}
        costlier = [
            each for each in values if own in values and prices[each] > prices[own] and values[each] < values[own]
        ]
        cheaper = [each for each in values if own in values and prices[each] < prices[own]]
        if other := min(costlier, key=prices.__getitem__, default=None):
            saving = prices[other] - prices[own]
            effects.append(ChoiceEffect((name,), f"{own} in place of {other}", True, cost, saving, values[own]))
        if other := min(cheaper, key=values.__getitem__, default=None):
            effects.append(ChoiceEffect((name,), other, False, cost, prices[own] - prices[other], values[other]))
    for index in sorted(profile.space.removed(types)):
        block, inside = block_name(index), tuple(name for name in profile.sensitivities if block_of(name) == index)
        saving = sum(min(profile.price(name, each, cost) for each in profile.sensitivities[name]) for name in inside)
        effects.append(ChoiceEffect(inside, f"removing {block}", True, cost, saving, profile.removals[block]))
    return tuple(effects)


def _worth_explaining(choice: CompressionChoice, chosen: int, useless: set[tuple[str, int]]) -> list[int]:
    """The chosen option if it compresses, or else the mildest that would help. Also a block's removal, if it stays."""
    if isinstance(choice, FormatChoice):
        if choice.attribute == "bits" and chosen == FLOAT_BITS:
            return list(choice.options[-2:-1])
        # Plain int8 needs no reason.
        is_plain = chosen == choice.uncompressed or (choice.attribute.endswith("bits") and chosen == INT8)
        return [] if is_plain else [chosen]
    options = [chosen]
    if chosen == choice.uncompressed:
        others = [option for option in choice.options[:-1] if option != REMOVED]
        helpful = [option for option in others if (choice.name, option) not in useless]
        options = helpful[-1:] or others[:1]
    if isinstance(choice, WidthChoice) and choice.block and REMOVED not in options:
        options.append(REMOVED)
    return options


def _describe(choice: CompressionChoice, option: int, space: CompressionSpace) -> tuple[str, tuple[str, ...]]:
    """An option in words, and the layers that it changes."""
    if isinstance(choice, FormatChoice):
        changes = {
            "bits": f"storing its weights in {option} bits",
            "activation_bits": f"taking its input in {option} bits",
            "density": f"zeroing {DENSE - option}% of its weights",
            "factors": f"splitting it into factors with {option}% of its MACs",
        }
        return changes[choice.attribute], (choice.layer,)
    if isinstance(choice, WidthChoice) and choice.block and option == REMOVED:
        return f"removing {choice.block}", space.structure.blocks[choice.block].layers
    if isinstance(choice, WidthChoice) and choice.group:
        group = space.structure.groups[choice.group]
        layers = tuple(group.producers)
        coupled = f" {choice.layer} and the layers coupled to it" if len(layers) > 1 else ""
        return f"narrowing{coupled} to {option * group.unit} channels", layers
    return f"setting {choice.name} to {option}", ()
