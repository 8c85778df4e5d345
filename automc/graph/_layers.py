"""Finds the layers: the convolutions and linear maps that hold a model's weights and do its work."""

from math import prod

from torch import nn

from automc.core import Layer
from automc.graph._trace import Call, Value

TRANSPOSED = ("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
LAYER_FUNCTIONS = ("linear", "conv1d", "conv2d", "conv3d", *TRANSPOSED)
TABLES = ("embedding", "embedding_bag")
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")


def layer_of(call: Call) -> str | None:
    """The name of the layer that made this call with its own weight, if one did."""
    if call.name not in LAYER_FUNCTIONS or (call.name in TRANSPOSED and groups_of(call) > 1):
        return None
    return call.module if call.argument(1, "weight").stored == f"{call.module}.weight" else None


def groups_of(call: Call) -> int:
    return 1 if call.name == "linear" else call.argument(6, "groups", 1)


def find_layers(model: nn.Module, calls: list[Call], batch_size: int) -> dict[str, Layer]:
    calls_of: dict[str, list[Call]] = {}
    reaches: dict[Call, set[str]] = {}
    for call in calls:
        if name := layer_of(call):
            calls_of.setdefault(name, []).append(call)
    for call in reversed(calls):
        reaches[call] = set()
        for user in (user for value in call.outputs for user in value.users):
            name = layer_of(user)
            reaches[call] |= {name} if name else reaches[user]
    return {name: _describe(model, name, own, reaches[own[0]], batch_size) for name, own in calls_of.items()}


def _describe(model: nn.Module, name: str, calls: list[Call], feeds: set[str], batch_size: int) -> Layer:
    call, transposed = calls[0], calls[0].name in TRANSPOSED
    outputs, inputs, *kernel = call.argument(1, "weight").shape
    # The tensors whose positions the work is proportional to. The weight's first axis runs over their channels.
    maps = [each.argument(0, "input") if transposed else each.outputs[0] for each in calls]
    shape = maps[0].shape
    if kernel:
        positions = shape[2:]
    elif len(shape) == 2 and shape[0] > batch_size:
        positions = (shape[0] // batch_size,)  # A detector's head takes each region as a row of the batch.
    else:
        positions = shape[1:-1]
    repeats = sum(prod(each.shape) for each in maps) / (batch_size * outputs * prod(positions))
    stride = call.argument(3, "stride", 1) if kernel and not transposed else 1
    if transposed:
        inputs, outputs = outputs, inputs
    return Layer(
        name=name,
        inputs=inputs * groups_of(call),
        outputs=outputs,
        groups=groups_of(call),
        kernel=tuple(kernel),
        stride=(stride,) * len(kernel) if isinstance(stride, int) else tuple(stride),
        positions=positions,
        calls=len(calls),
        repeats=repeats,
        norm=_own_batch_norm(model, calls) if kernel or len(shape) == 2 else None,
        feeds=tuple(sorted(feeds)),
        transposed=transposed,
        tied=_is_tied(model, name, calls),
    )


def _own_batch_norm(model: nn.Module, calls: list[Call]) -> str | None:
    """The batch normalisation that can be folded into a layer: it follows each call, and nothing else."""
    outputs = [call.outputs[0] for call in calls]
    if not all(len(value.users) == 1 and value.users[0].name == "batch_norm" for value in outputs):
        return None
    norms = [value.users[0] for value in outputs]
    module = model.get_submodule(norms[0].module)
    if not (isinstance(module, nn.modules.batchnorm._BatchNorm) and module.affine and module.track_running_stats):
        return None
    if any(value.is_output for value in outputs) or norms[0].argument(1, "running_mean").users != norms:
        return None
    return norms[0].module


def _is_tied(model: nn.Module, name: str, calls: list[Call]) -> bool:
    bias: Value | None = calls[0].argument(2, "bias")
    if calls[0].argument(1, "weight").users != calls:
        return True
    if bias is None:
        return getattr(model.get_submodule(name), "bias", None) is not None
    return bias.stored != f"{name}.bias" or bias.users != calls
