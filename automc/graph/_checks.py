"""Checks that a model still runs once its groups are narrowed, or its blocks removed, by trying it.

A trace cannot show a size that is written in the model's code. Many changes are tried at once, and bisected where they
fail, so that the number of trials does not grow with the model's depth.
"""

import gc
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from automc.core import Block, Group, Layer, PruningPlan, first_line, narrowing
from automc.graph._blocks import Branch
from automc.graph._channels import ChannelMap
from automc.graph._plan import apply_plan
from automc.graph._trace import Trace, stored_shapes, trace
from automc.models import forward

Change = TypeVar("Change", Group, Block)

_NO_TIME = "there was no time to check that it can be pruned"
_ONLY_TWO = "it has only two heads, or two channels in each of its parts, and must keep both"
_FEWEST_BATCHES = 3


class Checker:
    """Tries changes on short-lived models, which share their layers' weights with the original."""

    def __init__(
        self,
        model: nn.Module,
        example: Any,
        traced: Trace,
        parts: list[int],
        layers: Mapping[str, Layer],
        out_of_time: Callable[[], bool],
    ) -> None:
        self._model, self._example, self._trace, self._parts = model, example, traced, parts
        self._layers, self._out_of_time, self._shapes = layers, out_of_time, stored_shapes(model)
        self._weights = [model.get_submodule(name).weight for name in layers]
        self.reasons: dict[str, str] = {}
        """Why each rejected layer or block stays whole."""
        self.complete = True

    def narrowable(self, groups: list[Group]) -> dict[str, Group]:
        """The groups that can lose a channel, with any attributes that must shrink along with them."""
        # Modules of one class need the same treatment, so one of each says which form to try first.
        needs_counts: dict[tuple[type, str], bool] = {}
        forms = {}
        for group in groups:
            forms[group.name] = [group]
            if counts := self._counts(group):
                owner, _, attribute = group.name.rpartition(".")
                kind = type(self._model.get_submodule(owner)), attribute
                if kind not in needs_counts:
                    needs_counts[kind] = bool(self._failures([group], self._narrow))
                forms[group.name].insert(0 if needs_counts[kind] else 1, replace(group, counts=counts))

        passed: dict[str, Group] = {}
        reasons: dict[str, str] = {}
        for attempt in (0, 1):
            waiting = [each[attempt] for name, each in forms.items() if name not in passed and attempt < len(each)]
            for batch in _without_neighbours(waiting):
                failures = self._failures(batch, self._narrow, "the model fails once it is narrowed")
                passed |= {group.name: group for group in batch if group.name not in failures}
                reasons |= failures
        for group in groups:
            if group.name not in passed:
                is_at_limit = group.width <= group.narrowest and reasons[group.name] != _NO_TIME
                self.reasons |= dict.fromkeys(group.producers, _ONLY_TWO if is_at_limit else reasons[group.name])
        return {group.name: passed[group.name] for group in groups if group.name in passed}

    def removable(self, branches: list[Branch]) -> dict[str, Block]:
        """The blocks that can be removed."""
        blocks = {each: Block(each.modules[0], each.layers, each.zeroed(self._trace.paired)) for each in branches}
        failures = self._failures(list(blocks.values()), self._remove, "the model fails once its block is removed")
        self.reasons |= failures
        blocks = {branch: block for branch, block in blocks.items() if block.name not in failures}
        # Where the module that makes the sum does nothing else, all of it can go, which also trains faster.
        bypassed = {
            branch: Block(branch.scope[-1], branch.layers, PruningPlan(skipped={branch.scope[-1]: "input"}))
            for branch in self._identities(blocks)
        }
        failures = self._failures(list(bypassed.values()), self._remove)
        if not self.complete:
            # A block's name depends on this check, and must be the same on every run.
            self.reasons |= {block.name: _NO_TIME for block in blocks.values()}
            return {}
        blocks |= {branch: block for branch, block in bypassed.items() if block.name not in failures}
        return {block.name: block for block in blocks.values()}

    def _failures(
        self, changes: list[Change], attempt: Callable[[list[Change]], None], context: str = ""
    ) -> dict[str, str]:
        """The changes that fail, by name, each with the reason."""
        if not changes:
            return {}
        if self._out_of_time():
            self.complete = False
            return {change.name: _NO_TIME for change in changes}
        gc.collect(0)  # The last attempt's model may hold cycles, and `analyse` has paused the collector.
        try:
            attempt(changes)
            return {}
        except Exception as error:  # The user's forward may raise anything.
            reason = f"{context}: {first_line(error)}"
        if len(changes) == 1:
            return {changes[0].name: reason}
        middle = len(changes) // 2
        return self._failures(changes[:middle], attempt, context) | self._failures(changes[middle:], attempt, context)

    def _narrow(self, groups: list[Group]) -> None:
        model = self._changed(narrowing({group: np.array([0]) for group in groups}, self._shapes))
        if not self._parts:
            self._check(model, self._output_shapes(model))
            return
        traced = trace(model, self._example)
        self._check(model, traced.shapes)
        if ChannelMap(traced.calls).parts != self._parts:
            raise ValueError("its channels are then divided differently")

    def _remove(self, blocks: list[Block]) -> None:
        model = self._changed(_removal(blocks))
        self._check(model, self._output_shapes(model))

    def _check(self, model: nn.Module, shapes: list[tuple[int, ...]]) -> None:
        if shapes != self._trace.shapes:
            raise ValueError("its output changes shape")
        if self._trains:
            # An auxiliary head runs only in training, where the trace has not seen it.
            self._output_shapes(model.train())

    @cached_property
    def _trains(self) -> bool:
        try:
            self._output_shapes(self._changed(PruningPlan()).train())
        except Exception:  # The user's forward may raise anything.
            return False
        return True

    def _changed(self, plan: PruningPlan) -> nn.Module:
        return apply_plan(self._model, plan, shared=self._weights)

    @torch.no_grad()
    def _output_shapes(self, model: nn.Module) -> list[tuple[int, ...]]:
        with torch.random.fork_rng(devices=[]):
            return [tuple(output.shape) for output in forward(model, self._example)]

    def _counts(self, group: Group) -> dict[str, int]:
        """The attributes of the module around a group's layer that may state its width, or its heads and their size."""
        owner = group.name.rpartition(".")[0]
        numbers = {name: each for name, each in vars(self._model.get_submodule(owner)).items() if type(each) is int}
        if group.unit == 1:
            # As in torchvision's ViT, which reshapes its patches to `hidden_dim`.
            stated = group.normalised and numbers.get("hidden_dim") == group.width
            return {f"{owner}.hidden_dim".lstrip("."): group.width} if stated else {}
        totals = {rows.size for rows in group.readers.values()}
        heads = {group.width}
        # Grouped queries have several heads for each of the group's.
        smallest = min(rows.shape[1] for rows in group.producers.values())
        heads |= {rows.size // smallest for rows in group.producers.values() if rows.shape[1] % smallest == 0}
        return {
            f"{owner}.{name}".lstrip("."): value
            for name, value in numbers.items()
            if value in totals or (value in heads and name.endswith(("head", "heads")))
        }

    def _identities(self, blocks: Mapping[Branch, Block]) -> list[Branch]:
        """The branches without which the module that makes the sum returns its input, as the original calls it."""
        layers_in = Counter(name for call in self._trace.calls if call.module in self._layers for name in call.scope)
        alone = {}
        for branch in blocks:
            layer_calls = sum(call.module in self._layers for call in branch.calls)
            if branch.scope[-1] and layers_in[branch.scope[-1]] == layer_calls:
                alone[branch.scope[-1]] = branch
        if not alone or not self.complete:
            return []
        without, found = self._changed(_removal([blocks[branch] for branch in alone.values()])), []

        def compare(name: str, _module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            # The module may work in place.
            own_args, own_kwargs = tree_map_only(Tensor, torch.clone, (args, kwargs))
            output = without.get_submodule(name)(*own_args, **own_kwargs)
            if args and isinstance(args[0], Tensor) and isinstance(output, Tensor) and torch.equal(output, args[0]):
                found.append(alone[name])

        with ExitStack() as hooks:
            for name in alone:
                module = self._model.get_submodule(name)
                hooks.enter_context(module.register_forward_pre_hook(partial(compare, name), with_kwargs=True))
            self._output_shapes(self._model)
        return found


def _removal(blocks: list[Block]) -> PruningPlan:
    return PruningPlan(skipped={name: returns for block in blocks for name, returns in block.removal.skipped.items()})


def _without_neighbours(groups: list[Group]) -> list[list[Group]]:
    """Batches in which no layer reads one group and writes another.

    Code such as `conv(x).view(x.shape)` works if both widths shrink together, and must be seen to fail if one does.
    """
    batches: dict[int, tuple[list[Group], set[str], set[str]]] = {}
    for index, group in enumerate(groups):
        for number in count(index % _FEWEST_BATCHES):
            members, readers, producers = batches.setdefault(number, ([], set(), set()))
            if readers.isdisjoint(group.producers) and producers.isdisjoint(group.readers):
                members.append(group)
                readers.update(group.readers)
                producers.update(group.producers)
                break
    return [members for members, _, _ in batches.values()]
