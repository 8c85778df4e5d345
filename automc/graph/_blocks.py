"""Finds residual branches from the shape of the graph: work that is only ever added to its own input."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from automc.core import PruningPlan
from automc.graph._layers import layer_of
from automc.graph._trace import Call, Value


@dataclass(frozen=True)
class Branch:
    calls: tuple[Call, ...]
    layers: tuple[str, ...]
    last: str | None
    """The layer whose output, normalised or not, goes straight into the sum."""
    home: str
    """The module that makes the sum."""
    modules: tuple[str, ...]
    """The largest modules that hold its weights and do nothing else. Empty if the branch changes the shape."""

    def silenced(self, paired: Collection[str]) -> PruningPlan:
        skipped: dict[str, Any] = {
            name: ("zero" if name == self.modules[-1] else "input") + ", None" * (name in paired)
            for name in self.modules
        }
        return PruningPlan(skipped=skipped)


def find_branches(calls: list[Call]) -> list[Branch]:
    order = {call: index for index, call in enumerate(calls)}
    sums = [call for call in calls if _is_residual_sum(call)]
    branches, learnt = [], _after_weights(calls)
    for call in sums:
        sides = [(value, sorted(_serving_only(value, call), key=order.__getitem__)) for value in call.inputs]
        (shortcut, beside), (end, inside) = sorted(sides, key=lambda side: len(_layers(side[1])))
        if len(_layers(inside)) > len(_layers(beside)) and not set(inside) & set(sums):
            entries = {value for step in inside for value in step.inputs if value.live and value.producer not in inside}
            # It may also read what no weight has touched, such as an attention mask.
            modules = (
                _whole_modules(inside, calls) if shortcut in entries and learnt.isdisjoint(entries - {shortcut}) else ()
            )
            branches.append(Branch(tuple(inside), _layers(inside), _last_layer(end), call.scope[-1], modules))
    return branches


def _after_weights(calls: list[Call]) -> set[Value]:
    found: set[Value] = set()
    for call in calls:
        if layer_of(call) or not found.isdisjoint(call.inputs):
            found.update(call.outputs)
    return found


def _is_residual_sum(call: Call) -> bool:
    operands = [value for value in call.inputs if value.live and value.shape == call.outputs[0].shape]
    return call.name == "add" and len(set(operands)) == 2 and not call.kwargs


def _layers(calls: list[Call]) -> tuple[str, ...]:
    return tuple(name for call in calls if (name := layer_of(call)))


def _serving_only(operand: Value, user: Call) -> set[Call]:
    """The calls that would have no purpose if `user` did not read `operand`."""
    found: set[Call] = set()
    pending = [operand]
    while pending:
        call = pending.pop().producer
        if call is None or call in found:
            continue
        if all(
            not value.is_output and all(reader in found or (reader, value) == (user, operand) for reader in value.users)
            for value in call.outputs
        ):
            found.add(call)
            pending += call.inputs
    return found


def _last_layer(end: Value) -> str | None:
    call = end.producer
    if call and call.name == "batch_norm":
        call = call.inputs[0].producer
    return layer_of(call) if call else None


def _whole_modules(inside: list[Call], calls: list[Call]) -> tuple[str, ...]:
    members = set(inside)
    shared = {name for call in calls if call not in members for name in call.scope}
    modules = []
    for call in inside:
        own = next((name for name in call.scope if name not in shared), None)
        if own is None and layer_of(call):
            return ()
        if own is not None and any(value.stored for value in call.inputs):
            modules.append(own)
    return tuple(dict.fromkeys(modules))
