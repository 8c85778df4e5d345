"""Skips the part of a forward pass that comes before a change."""

from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.models import forward

_MOST_BYTES = 400_000_000
_STAGES, _LAYERS_IN_A_BLOCK = 16, 7


class PrefixCache:
    """What each of a model's stages returned for one batch. A stage is a module about the size of a block."""

    def __init__(self, model: nn.Module, layers: Collection[str], inputs: Any) -> None:
        self.inputs = inputs
        self._clock = count()
        self._starts: dict[nn.Module, int] = {}
        self._runs: Counter[nn.Module] = Counter()
        self._results: dict[nn.Module, tuple[int, Any]] = {}
        self._states: dict[nn.Module, list[Any]] = {}
        self._bytes = 0
        stages = _stages(model, {model.get_submodule(name) for name in layers})
        # A hook inside a stage may hand something out, which skipping the stage would not.
        stages = [stage for stage in stages if not any(each._forward_hooks for each in stage.modules())]
        with torch.no_grad(), ExitStack() as hooks:
            for module in model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    hooks.enter_context(module.register_forward_pre_hook(self._enter))
            for stage in stages:
                hooks.enter_context(stage.register_forward_pre_hook(self._note_state, with_kwargs=True))
                hooks.enter_context(stage.register_forward_hook(self._leave, with_kwargs=True))
            forward(model, inputs)

    @contextmanager
    def skipping_until(self, changed: Collection[nn.Module]) -> Iterator[None]:
        """The stages that ended before any of the `changed` modules began return their results again, at once."""
        first = min((self._starts.get(module, 0) for module in changed), default=0)
        skipped = [stage for stage, (end, _) in self._results.items() if end < first and self._runs[stage] == 1]
        for stage in skipped:
            stage.forward = partial(_copy_of, self._results[stage][1])
        try:
            yield
        finally:
            for stage in skipped:
                del stage.forward

    def _enter(self, module: nn.Module, _args: Any) -> None:
        self._starts.setdefault(module, next(self._clock))
        self._runs[module] += 1

    def _note_state(self, stage: nn.Module, args: Any, kwargs: Any) -> None:
        self._states[stage] = _state(stage, args, kwargs)

    def _leave(self, stage: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        is_pure = self._states.pop(stage) == _state(stage, args, kwargs)
        leaves = tree_leaves((args, kwargs, output))
        if is_pure and all(isinstance(leaf, Tensor | int | float | None) for leaf in leaves):
            self._bytes += sum(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
            if self._bytes <= _MOST_BYTES:
                self._results[stage] = next(self._clock), _copy_of(output)


def _copy_of(result: Any, *_args: Any, **_kwargs: Any) -> Any:
    """What comes next may work in place."""
    return tree_map_only(Tensor, torch.clone, result)


def _state(stage: nn.Module, args: Any, kwargs: Any) -> list[Any]:
    """Changes if a stage has a side effect: on its arguments, or on its own attributes."""
    versions = [leaf._version for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    attributes = [id(leaf) for module in stage.modules() for leaf in _attributes(module)]
    return [versions, attributes]


def _attributes(module: nn.Module) -> list[Any]:
    return tree_leaves([value for name, value in vars(module).items() if "hook" not in name])


def _stages(model: nn.Module, layers: set[nn.Module]) -> list[nn.Module]:
    most = max(_LAYERS_IN_A_BLOCK, len(layers) // _STAGES)
    stages, pending = [], list(model.children())
    while pending:
        module = pending.pop()
        if isinstance(module, nn.ModuleList | nn.ModuleDict) or len(layers.intersection(module.modules())) > most:
            pending += module.children()
        elif not isinstance(module, torch.jit.ScriptModule) and "forward" not in vars(module):
            stages.append(module)
    return list(dict.fromkeys(stages))
