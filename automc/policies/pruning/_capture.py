"""Stops a forward pass at each layer, to look at its input and its result, and perhaps to change it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from automc.core import Layer, Structure
from automc.graph import LAYER_FUNCTIONS, function_name
from automc.models import forward

Positions = tuple[Tensor, ...]
"""Places in a layer's output: their indices along each axis but that of the channels."""


class StopCapture(BaseException):
    """Ends a forward pass early. It is no Exception, so that the model's own handlers let it by."""


@dataclass
class LayerCapture:
    """One call of a layer, up to the last step that is still linear in its weights."""

    layer: Layer
    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor = field(init=False)
    """After the layer's batch normalisation, if it has one, and without the shortcut."""
    shortcut: Tensor | None = None

    @property
    def input(self) -> Tensor:
        return self._argument(0, "input")

    @property
    def channel_axis(self) -> int:
        return 1 if self.layer.kernel else -1

    def patches(self, positions: Positions) -> Tensor:
        """What the flattened weight multiplies, at each position of the output."""
        if not self.layer.kernel:
            return rows_at(self.input, -1, positions)
        maps = self.input.movedim(1, -1)
        places, inside = self._taps(positions)
        if places.numel() < prod(maps.shape[:-1]) / 4:
            taps = maps[torch.unravel_index(places, maps.shape[:-1])]
        else:  # Reading whole rows is quicker, and repays a copy with the channels last.
            taps = F.embedding(places, maps.flatten(0, -2).contiguous())
        taps[~inside] = 0
        return taps.mT.flatten(1)

    def _taps(self, positions: Positions) -> tuple[Tensor, Tensor]:
        """For each position and each tap of the kernel: where in the input it reads, and if that is no padding."""
        strides, dilations = (
            self._setting(3, "stride", 1),
            self._setting(7 if self.layer.transposed else 5, "dilation", 1),
        )
        padding = self._argument(4, "padding", 0)
        if padding == "same":
            paddings = [dilation * (size - 1) // 2 for dilation, size in zip(dilations, self.layer.kernel, strict=True)]
        else:
            paddings = [0] * len(strides) if padding == "valid" else self._setting(4, "padding", 0)
        places = positions[0][:, None]
        inside = torch.ones_like(places, dtype=torch.bool)
        for axis, length in enumerate(self.input.shape[2:]):
            offsets = torch.arange(self.layer.kernel[axis]) * dilations[axis] - paddings[axis]
            if self.layer.transposed:
                spread = positions[axis + 1][:, None] - offsets
                read, exists = spread // strides[axis], spread % strides[axis] == 0
            else:
                read, exists = positions[axis + 1][:, None] * strides[axis] + offsets, torch.tensor(True)
            exists = exists & (read >= 0) & (read < length)
            places = (places[:, :, None] * length + read.clamp(0, length - 1)[:, None]).flatten(1)
            inside = (inside[:, :, None] & exists[:, None]).flatten(1)
        return places, inside

    def _argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)

    def _setting(self, position: int, keyword: str, default: int) -> list[int]:
        """A convolution's argument, with a value for each spatial axis."""
        return np.broadcast_to(self._argument(position, keyword, default), len(self.layer.kernel)).tolist()


def grid_of(tensor: Tensor, channel_axis: int) -> torch.Size:
    """A tensor's shape without its channels."""
    return torch.atleast_2d(tensor).movedim(channel_axis, -1).shape[:-1]


def rows_at(tensor: Tensor, channel_axis: int, positions: Positions) -> Tensor:
    """A row of channels for each position."""
    return torch.atleast_2d(tensor).movedim(channel_axis, -1)[positions]


def finite_rows(*tables: Tensor) -> tuple[Tensor, ...]:
    """The rows that are finite in all the tables. A model may leave NaN at padded positions, and then discard them."""
    finite = torch.stack([table.sum(1) for table in tables]).isfinite().all(0)
    return tables if finite.all() else tuple(table[finite] for table in tables)


def refittable(structure: Structure) -> list[str]:
    """The layers that are one dense matrix, which nothing else uses."""
    return [name for name, layer in structure.layers.items() if layer.groups == 1 and not layer.tied]


@torch.no_grad()
def capture_layers(
    model: nn.Module,
    structure: Structure,
    layers: Collection[str],
    inputs: Any,
    visit: Callable[[LayerCapture], None],
    changes_layers: bool = False,
) -> list[Tensor]:
    """Runs the model, visits each call of `layers`, and returns the outputs; none if `visit` raises StopCapture.

    With `changes_layers`, the pass goes on with each layer as `visit` has left it, and captures have no `output`.
    """
    try:
        with _Interceptor(model, structure, layers, visit, changes_layers):
            return forward(model, inputs)
    except StopCapture:
        return []


class _Interceptor(TorchFunctionMode):
    """Follows each layer's output through its batch normalisation, and into the sum with its shortcut."""

    def __init__(
        self,
        model: nn.Module,
        structure: Structure,
        layers: Collection[str],
        visit: Callable[[LayerCapture], None],
        changes_layers: bool,
    ) -> None:
        super().__init__()
        self._model, self._branch_ends = model, structure.branch_ends
        self._visit, self._changes_layers = visit, changes_layers
        self._layers = {id(model.get_submodule(name).weight): structure.layers[name] for name in layers}
        # By the id of its output so far: each capture that is not complete, and the calls that it waits for.
        self._waiting: dict[int, tuple[LayerCapture, list[str]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, function_name(func)
        if name in LAYER_FUNCTIONS and (layer := self._layers.get(id(args[1] if args[1:] else kwargs["weight"]))):
            return self._start(LayerCapture(layer, func, args, kwargs))
        for index, operand in enumerate(args[:2]):
            if id(operand) not in self._waiting or self._waiting[id(operand)][1][0] != name:
                continue
            capture, awaited = self._waiting.pop(id(operand))
            if name == "batch_norm":
                capture.output = func(*args, **kwargs)
                return self._advance(capture, awaited[1:])
            capture.shortcut = args[1 - index]
            self._visit(capture)
            if self._changes_layers:
                operand.copy_(self._run_again(capture))
        return func(*args, **kwargs)

    def _start(self, capture: LayerCapture) -> Tensor:
        ends_branch = capture.layer.name in self._branch_ends
        if self._changes_layers and not ends_branch:
            self._visit(capture)
            return capture.function(*capture.args, **capture.kwargs)
        capture.output = capture.function(*capture.args, **capture.kwargs)
        awaited = ["batch_norm"] if capture.layer.norm else []
        return self._advance(capture, [*awaited, "add"] if ends_branch else awaited)

    def _advance(self, capture: LayerCapture, awaited: list[str]) -> Tensor:
        if awaited:
            self._waiting[id(capture.output)] = capture, awaited
        else:
            self._visit(capture)
        return capture.output

    def _run_again(self, capture: LayerCapture) -> Tensor:
        output = capture.function(*capture.args, **capture.kwargs)
        if capture.layer.norm is None:
            return output
        norm: Any = self._model.get_submodule(capture.layer.norm)
        return F.batch_norm(output, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
