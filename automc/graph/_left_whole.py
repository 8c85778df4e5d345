"""Lists what holds weights or does MACs without being a layer, with the reason that it is not pruned."""

from collections.abc import Callable, Collection

from torch import nn

from automc.graph._layers import LAYER_FUNCTIONS, RECURRENT, TABLES, TRANSPOSED, groups_of, layer_of
from automc.graph._trace import Call, Value

_PRODUCTS = ("matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "scaled_dot_product_attention")
_CELLS = ("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell")
_WORKING = {*LAYER_FUNCTIONS, *TABLES, *RECURRENT, *_CELLS, *_PRODUCTS, "bilinear", "multi_head_attention_forward"}


def other_weights(
    model: nn.Module, calls: list[Call], narrowed: Collection[str], is_exempt: Callable[[Call], bool]
) -> dict[str, str]:
    """The reasons, by the name of a module or of a bare parameter.

    `narrowed` names the tensors that a group narrows, and `is_exempt` says which calls need no reason.
    """
    reasons: dict[str, str] = {}
    accounted = set(narrowed)
    for call in calls:
        if call.name not in _WORKING:
            continue
        weights = [name for value in call.inputs for name in _stored_behind(value)]
        accounted.update(weights)
        if not layer_of(call) and not is_exempt(call):
            reasons.setdefault(_name(model, call, weights), _reason(model, call, weights))
    used = {value.stored: call.name for call in reversed(calls) for value in call.inputs}
    for name, parameter in model.named_parameters():
        if name in accounted or sum(size > 1 for size in parameter.shape) < 2:
            continue
        if name in used:
            reason = f"it is a parameter that `{used[name]}` reads, outside any layer"
        else:
            reason = "it does not run at inference, or runs inside TorchScript"
        reasons.setdefault(name.removesuffix(".weight"), reason)
    return reasons


def _stored_behind(value: Value) -> list[str]:
    """The parameters and buffers that a constant is computed from."""
    names, pending, seen = [], [value], set()
    while pending:
        value = pending.pop()
        if value.live or value in seen:
            continue
        seen.add(value)
        if value.stored:
            names.append(value.stored)
        elif value.producer and not layer_of(value.producer):
            pending += value.producer.inputs
    return names


def _name(model: nn.Module, call: Call, weights: list[str]) -> str:
    is_leaf = not any(model.get_submodule(call.module).children())
    if weights and call.name in LAYER_FUNCTIONS and not is_leaf:
        return weights[0].removesuffix(".weight")
    return call.module or next(iter(weights), type(model).__name__)


def _reason(model: nn.Module, call: Call, weights: list[str]) -> str:
    if call.name in TABLES:
        return "it is an embedding table, and its width is in no group"
    if call.name in RECURRENT or call.name in _CELLS:
        return "it is a recurrent layer, which keeps the width of its state"
    if call.name in TRANSPOSED and groups_of(call) > 1:
        return "it is a grouped transposed convolution"
    if call.name in LAYER_FUNCTIONS:
        stored = call.argument(1, "weight").stored
        if stored is None:
            return "its weight is computed on each call"
        if hasattr(model.get_submodule(call.module), "weight"):
            return f"its weight is tied to {stored}"
        return "its weight is not the `weight` of the module that applies it"
    if weights and sum(value.live for value in call.inputs) < 2:
        return f"its weight is applied by `{call.name}`, and not by a convolution or a linear layer"
    return f"its work is in `{call.name}`, over channels that are in no group"
