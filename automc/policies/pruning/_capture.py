"""Stops a forward pass at each layer, to look at its input and its result, and perhaps to change it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from automc.core import Structure
from automc.graph import LAYER_FUNCTIONS, function_name
from automc.models import forward


@dataclass
class LayerCapture:
    """One layer's work, up to the last step that is still linear in its weights."""

    name: str
    call: tuple[Callable[..., Tensor], tuple[Any, ...], dict[str, Any]]
    output: Tensor
    """After the layer's normalisation, if it has one, and without the shortcut."""
    shortcut: Tensor | None = None
    awaited: list[str] = field(default_factory=list)

    @property
    def is_linear(self) -> bool:
        return function_name(self.call[0]) == "linear"

    @property
    def positions(self) -> int:
        """Over all examples."""
        return self.output.numel() // self.output.shape[-1 if self.is_linear else 1]

    def rows(self, tensor: Tensor, positions: Tensor) -> Tensor:
        """A row of channels for each position, from a tensor shaped like the output."""
        tensor = tensor if self.is_linear else tensor.movedim(1, -1)
        return tensor[np.unravel_index(positions.numpy(), tensor.shape[:-1])] if tensor.ndim > 1 else tensor[None]

    def patches(self, positions: Tensor) -> Tensor:
        """What the flattened weight multiplies, at each position of the output."""
        inputs, weight, *settings = self.call[1]
        if self.is_linear:
            return self.rows(inputs, positions)
        _bias, stride, padding, dilation, _groups = settings
        spans = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
        if isinstance(padding, str):
            sides = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
        else:
            sides = [(amount, amount) for amount in padding]
        windows = F.pad(inputs, [amount for side in reversed(sides) for amount in side])
        for axis, (span, step, gap) in enumerate(zip(spans, stride, dilation, strict=True), start=2):
            windows = windows.unfold(axis, span, step)[..., ::gap]
        windows = windows.movedim(1, len(spans) + 1)
        return windows[np.unravel_index(positions.numpy(), windows.shape[: len(spans) + 1])].flatten(1)


def tappable(structure: Structure) -> list[str]:
    """The layers that are one dense matrix, used once."""
    return [name for name, layer in structure.layers.items() if layer.groups == 1 and layer.calls == 1]


@torch.no_grad()
def capture_layers(
    model: nn.Module, structure: Structure, layers: Collection[str], inputs: Any, visit: Callable[[LayerCapture], bool]
) -> Any:
    """Runs the model. Where `visit` returns True it has changed the layer, which then runs again."""
    with _Tap(model, structure, layers, visit):
        return forward(model, inputs)


class _Tap(TorchFunctionMode):
    def __init__(
        self, model: nn.Module, structure: Structure, layers: Collection[str], visit: Callable[[LayerCapture], bool]
    ) -> None:
        super().__init__()
        self._model, self._structure, self._visit = model, structure, visit
        self._layers = {id(model.get_parameter(f"{name}.weight")): name for name in layers}
        self._open: dict[int, LayerCapture] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        if name in LAYER_FUNCTIONS and len(args) == (3 if name == "linear" else 7) and id(args[1]) in self._layers:
            layer = self._layers[id(args[1])]
            awaited = ["batch_norm"] * bool(self._structure.layers[layer].norm)
            awaited += ["add"] * (layer in self._structure.branch_ends)
            return self._advance(LayerCapture(layer, (func, args, kwargs), func(*args, **kwargs), awaited=awaited))
        for index, operand in enumerate(args[:2]):
            visit = self._open.get(id(operand))
            if visit and visit.awaited[0] == name:
                del self._open[id(operand)], visit.awaited[0]
                if name == "batch_norm":
                    visit.output = func(*args, **kwargs)
                    return self._advance(visit)
                visit.shortcut = args[1 - index]
                operand.copy_(self._advance(visit))
        return func(*args, **kwargs)

    def _advance(self, visit: LayerCapture) -> Tensor:
        if visit.awaited:
            self._open[id(visit.output)] = visit
        elif self._visit(visit):
            func, args, kwargs = visit.call
            visit.output = func(*args, **kwargs)
            if norm_name := self._structure.layers[visit.name].norm:
                norm: Any = self._model.get_submodule(norm_name)
                statistics = norm.running_mean, norm.running_var, norm.weight, norm.bias
                visit.output = F.batch_norm(visit.output, *statistics, eps=norm.eps)
        return visit.output
