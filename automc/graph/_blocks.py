"""Finds residual branches from the shape of the graph: work that is only ever added to its own input."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from automc.core import PruningPlan
from automc.graph._layers import layer_of
from automc.graph._trace import Call, Value


@dataclass(frozen=True, eq=False)
class Branch:
    """The side of a residual sum that does the work."""

    calls: tuple[Call, ...]
    layers: tuple[str, ...]
    last: str | None
    """The layer whose output, normalised or not, goes straight into the sum."""
    scope: tuple[str, ...]
    """The modules around the sum, outermost first."""
    modules: tuple[str, ...]
    """The largest modules that hold its weights and do nothing else. Empty if the branch changes the shape."""

    def zeroed(self, paired: Collection[str]) -> PruningPlan:
        """The plan by which it adds zeros. `paired` are the modules that return a pair."""
        skipped: dict[str, Any] = {}
        for name in self.modules:
            returns = "zero" if name == self.modules[-1] else "input"
            skipped[name] = f"{returns}, None" if name in paired else returns
        return PruningPlan(skipped=skipped)


def find_branches(calls: list[Call]) -> list[Branch]:
    order = {call: index for index, call in enumerate(calls)}
    calls_in = Counter(name for call in calls for name in set(call.scope))
    after_weights = _after_weights(calls)
    branches: list[Branch] = []
    sums: set[Call] = set()
    for call in filter(_is_residual_sum, calls):
        sides = [(value, _serving_only(value, call)) for value in call.inputs]
        (shortcut, beside), (end, members) = sorted(sides, key=lambda side: len(_layers(side[1])))
        # Rotary embeddings and relative positions may lie inside a branch, and have no layer that reads the input.
        if not _layers([step for step in members if step.outputs[0].live]):
            continue
        sums.add(call)
        if len(_layers(members)) == len(_layers(beside)) or not sums.isdisjoint(members):
            continue
        inside = sorted(members, key=order.__getitem__)
        entries = {value for step in inside for value in step.inputs if value.live and value.producer not in members}
        modules: tuple[str, ...] = ()
        # It may also read what no weight has touched, such as an attention mask.
        if shortcut in entries and after_weights.isdisjoint(entries - {shortcut}):
            modules = _whole_modules(inside, calls_in)
        branches.append(Branch(tuple(inside), _layers(inside), _last_layer(end), call.scope, modules))
    return branches


def branch_ends(branches: list[Branch], calls: list[Call]) -> frozenset[str]:
    """The layers that end a branch each time that they run."""
    runs = Counter(map(layer_of, calls))
    ends = Counter(branch.last for branch in branches if branch.last)
    return frozenset(name for name, count in ends.items() if count == runs[name])


def _after_weights(calls: list[Call]) -> set[Value]:
    found: set[Value] = set()
    for call in calls:
        if layer_of(call) or not found.isdisjoint(call.inputs):
            found.update(call.outputs)
    return found


def _is_residual_sum(call: Call) -> bool:
    operands = [value for value in call.inputs if value.live and value.shape == call.outputs[0].shape]
    return call.name == "add" and len(set(operands)) == 2 and not call.kwargs


def _layers(calls: Collection[Call]) -> tuple[str, ...]:
    return tuple(name for call in calls if (name := layer_of(call)))


def _serving_only(operand: Value, user: Call) -> set[Call]:
    """The calls that would have no purpose if `user` did not read `operand`."""
    found: set[Call] = set()

    def is_needed(value: Value) -> bool:
        others = (reader for reader in value.users if (reader, value) != (user, operand))
        return value.is_output or not found.issuperset(others)

    pending = [operand]
    while pending:
        call = pending.pop().producer
        if call is not None and call not in found and not any(map(is_needed, call.outputs)):
            found.add(call)
            pending += call.inputs
    return found


def _last_layer(end: Value) -> str | None:
    call = end.producer
    if call and call.name == "batch_norm":
        call = call.inputs[0].producer
    return layer_of(call) if call else None


def _whole_modules(inside: list[Call], calls_in: Counter[str]) -> tuple[str, ...]:
    """The modules whose calls all lie inside a branch. `calls_in` counts all the calls that each module makes."""
    branch_calls_in = Counter(name for call in inside for name in set(call.scope))
    # A table of relative positions, which all blocks share, does not belong to the last of them that is left.
    on_the_input = {name for call in inside if call.outputs[0].live for name in call.scope}
    modules = []
    for call in inside:
        own = next((name for name in call.scope if branch_calls_in[name] == calls_in[name]), None)
        if own is None and layer_of(call):
            return ()
        if own is not None and own in on_the_input and any(value.stored for value in call.inputs):
            modules.append(own)
    return tuple(dict.fromkeys(modules))
