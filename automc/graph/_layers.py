"""Finds the layers: the convolutions and linear maps that hold a model's weights and do its work."""

from math import prod

from torch import nn

from automc.core import Layer
from automc.graph._trace import Call, Value

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d")
LAYER_FUNCTIONS = (*CONVOLUTIONS, "linear")


def layer_of(call: Call) -> str | None:
    """The name of the layer that made this call with its own weight, if one did."""
    if call.name in LAYER_FUNCTIONS and call.argument(1, "weight").stored == f"{call.scope[-1]}.weight":
        return call.scope[-1]
    return None


def sole_user(value: Value, name: str) -> Call | None:
    if len(value.users) == 1 and not value.is_output and value.users[0].name == name:
        return value.users[0]
    return None


def find_layers(model: nn.Module, calls: list[Call], batch_size: int) -> dict[str, Layer]:
    calls_of: dict[str, list[Call]] = {}
    reaches: dict[Call, set[str]] = {}
    for call in calls:
        if name := layer_of(call):
            calls_of.setdefault(name, []).append(call)
    for call in reversed(calls):
        users = [user for value in call.outputs for user in value.users]
        reaches[call] = set().union(*({name} if (name := layer_of(user)) else reaches[user] for user in users))
    return {name: _describe(model, name, own, reaches[own[0]], batch_size) for name, own in calls_of.items()}


def _describe(model: nn.Module, name: str, calls: list[Call], feeds: set[str], batch_size: int) -> Layer:
    call, output = calls[0], calls[0].outputs[0]
    outputs, inputs, *kernel = call.argument(1, "weight").shape
    groups = call.argument(6, "groups", 1) if kernel else 1
    stride = call.argument(3, "stride", 1) if kernel else ()
    norm = sole_user(output, "batch_norm") if len(calls) == 1 and (kernel or len(output.shape) == 2) else None
    module = model.get_submodule(norm.scope[-1]) if norm else None
    foldable = isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine and module.track_running_stats
    # A detector's head takes each region as a row of the batch.
    regions = (output.shape[0] // batch_size,) if len(output.shape) == 2 and output.shape[0] > batch_size else ()
    positions = output.shape[2:] if kernel else regions or output.shape[1:-1]
    return Layer(
        name=name,
        inputs=inputs * groups,
        outputs=outputs,
        groups=groups,
        kernel=tuple(kernel),
        stride=(stride,) * len(kernel) if isinstance(stride, int) else tuple(stride),
        positions=positions,
        calls=len(calls),
        repeats=sum(prod(each.outputs[0].shape) for each in calls) / (batch_size * outputs * prod(positions)),
        norm=norm.scope[-1] if norm and foldable and len(norm.argument(1, "running_mean").users) == 1 else None,
        feeds=tuple(sorted(feeds)),
    )
