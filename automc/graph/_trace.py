"""Records one eager forward pass as a graph of torch calls, whatever Python lies between them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from automc.models import forward, tensors_in


@dataclass(eq=False)
class Value:
    """A tensor at one moment: an in-place call makes a new value."""

    shape: tuple[int, ...]
    live: bool = False
    """Whether it depends on the model's input."""
    stored: str | None = None
    """Its name, for a parameter or a buffer."""
    producer: "Call | None" = None
    users: list["Call"] = field(default_factory=list)
    is_output: bool = False


@dataclass(eq=False)
class Call:
    """One call of a torch function, with a Value in place of each tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    scope: tuple[str, ...]
    """The modules that it ran inside, outermost first."""
    inputs: list[Value]
    outputs: list[Value] = field(default_factory=list)
    in_place: bool = False

    @cached_property
    def name(self) -> str:
        return function_name(self.function)

    @property
    def module(self) -> str:
        """The innermost module that it ran inside."""
        return self.scope[-1] if self.scope else ""

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


def function_name(function: Callable[..., Any]) -> str:
    """One name for all spellings of an operation: `add`, `add_`, `__add__`, `__iadd__` and `__radd__`."""
    name = getattr(function, "__name__", "")
    if name.startswith("__") and name[2] in "ir" and name[3:-2] in ("add", "sub", "mul", "div", "truediv", "pow"):
        return name[3:-2]
    return name.strip("_")


def stored_tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def stored_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in stored_tensors(model).items()}


class Trace(NamedTuple):
    """The record of one forward pass."""

    calls: list[Call]
    returned: dict[str, list[Value]]
    """The tensor that each module returned, each time that it ran."""
    paired: set[str]
    """The modules that return a pair, as attention does with its weights, or a tuple that leaves the second out."""
    shapes: list[tuple[int, ...]]
    """Those of the model's outputs."""


def trace(model: nn.Module, example: Any) -> Trace:
    recorder = _Recorder()
    for name, tensor in stored_tensors(model).items():
        recorder.value(tensor).stored = name
    for tensor in tree_leaves(example):
        recorder.value(tensor).live = True
    with torch.no_grad(), torch.random.fork_rng(devices=[]), _scopes(model, recorder), recorder:
        outputs = forward(model, example)
    for tensor in outputs:
        recorder.value(tensor).is_output = True
    return Trace(
        _without_discarded(recorder.calls), recorder.returned, recorder.paired, [tuple(each.shape) for each in outputs]
    )


def _without_discarded(calls: list[Call]) -> list[Call]:
    """Leaves out each call on one tensor whose result nothing reads, such as attention's mean over its heads."""
    kept = []
    for call in reversed(calls):
        is_read = any(value.users or value.is_output for value in call.outputs)
        if is_read or call.in_place or len(call.inputs) != 1:
            kept.append(call)
        else:
            call.inputs[0].users.remove(call)
    return kept[::-1]


@contextmanager
def _scopes(model: nn.Module, recorder: "_Recorder") -> Iterator[None]:
    scope = recorder.scope

    def leave(_module: nn.Module, _inputs: Any, output: Any) -> None:
        name = scope.pop()
        if isinstance(output, Tensor):
            recorder.returned.setdefault(name, []).append(recorder.value(output))
        elif isinstance(output, tuple) and len(output) in (1, 2):
            recorder.paired.add(name)

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(lambda *_, name=name: scope.append(name)))
                hooks.enter_context(module.register_forward_hook(leave))
        yield


class _Recorder(TorchFunctionMode):
    """Notes each torch call that makes or changes a tensor."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.scope: list[str] = []
        self.returned: dict[str, list[Value]] = {}
        self.paired: set[str] = set()
        # Holding each tensor keeps its id from being reused.
        self._values: dict[int, tuple[Tensor, Value]] = {}

    def value(self, tensor: Tensor) -> Value:
        return self._values.setdefault(id(tensor), (tensor, Value(tuple(tensor.shape))))[1]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = tensors_in((args, kwargs))
        versions = {id(tensor): tensor._version for tensor in given}
        result = func(*args, **kwargs)
        made = [args[0]] if function_name(func) == "setitem" else tensors_in(result)
        # An input that comes back unchanged, as from dropout at inference, is no call at all.
        made = [tensor for tensor in made if versions.get(id(tensor)) != tensor._version]
        if made:
            # A tensor that only lends its type is no input.
            if function_name(func) in ("to", "type_as"):
                given = given[:1]
            elif function_name(func).startswith("new_"):
                given = given[1:]
            inputs = [self.value(tensor) for tensor in given]
            call = Call(func, *tree_map_only(Tensor, self.value, (args, kwargs)), tuple(self.scope), inputs)  # type: ignore[call-arg]
            call.in_place = any(id(tensor) in versions for tensor in made)
            for value in inputs:
                value.users.append(call)
            for tensor in made:
                call.outputs.append(Value(tuple(tensor.shape), any(value.live for value in inputs), producer=call))
                self._values[id(tensor)] = tensor, call.outputs[-1]
            self.calls.append(call)
        return result
