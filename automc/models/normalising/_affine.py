"""Finds the modules that equal one linear layer or convolution, by what they do to their input.

Examples are a layer with an unmerged low-rank adapter, a convolution that standardises its weight on each call, and
GPT-2's `Conv1D`. Such a module puts its input through linear operations only, and one of its weights already has the
size of the whole map, so that the plain layer is never larger.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from automc.core import PlainLayer
from automc.models._adapter import are_close, tensors_in
from automc.models._registry import forward

_CONVOLUTIONS = {"conv1d": nn.Conv1d, "conv2d": nn.Conv2d, "conv3d": nn.Conv3d}
_PRODUCTS = {"linear", "addmm", "matmul", "mm", "einsum", *_CONVOLUTIONS}
_OTHER_LINEAR = {
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "div", "truediv", "dropout"),
    *("view", "reshape", "flatten", "unflatten", "transpose", "permute", "contiguous", "clone"),
    *("to", "type", "type_as", "float"),
}
_TOLERANCE = 1e-4
# A power of two, so that probing loses nothing to the bias's rounding.
_PROBE = 4096.0


@dataclass(frozen=True)
class _Product:
    """A call that multiplies what came from the input by a weight."""

    name: str
    weight: Tensor
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(keyword, default)


class _NotLinear(Exception):
    """A module does something to its input that is not linear."""


class _LinearTrace(TorchFunctionMode):
    """Records a module's products, and stops it at the first operation on its input that is not linear."""

    def __init__(self, source: Tensor) -> None:
        super().__init__()
        self.products: list[_Product] = []
        # Holding each tensor keeps its id from being reused.
        self._from_input = {id(source): source}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result, operands = func(*args, **kwargs), tensors_in((args, kwargs))
        constants = [each for each in operands if id(each) not in self._from_input]
        name = getattr(func, "__name__", "").strip("_")
        if len(constants) == len(operands) or (name in ("get", "size", "dim", "len") and not tensors_in(result)):
            return result
        if name in _PRODUCTS and constants:
            self.products.append(_Product(name, max(constants, key=lambda each: each.ndim), args, kwargs))
        elif name not in _OTHER_LINEAR:
            raise _NotLinear
        self._from_input |= {id(each): each for each in tensors_in(result)}
        return result


@torch.no_grad()
def find_plain_equivalents(model: nn.Module, example: Any, keep_trainable: bool) -> dict[str, nn.Module]:
    """The plain layer that equals each such module, by name. The model is left as it is.

    With `keep_trainable`, only layers whose weight is the module's own parameter: the others would train differently.
    """
    found: dict[str, nn.Module] = {}
    for name, inputs in _inputs_of_candidates(model, example).items():
        if not any(name.startswith(f"{outer}.") for outer in found):
            try:
                if layer := _plain_equivalent(model.get_submodule(name), inputs, keep_trainable):
                    found[name] = layer
            except Exception:  # Besides _NotLinear, the user's forward may raise anything on a probe.
                continue
    return found


def _matrices(module: nn.Module, recurse: bool = True) -> list[Tensor]:
    return [parameter for parameter in module.parameters(recurse) if parameter.ndim > 1]


def _inputs_of_candidates(model: nn.Module, example: Any) -> dict[str, list[Tensor]]:
    """What each module with weights was given, outermost first, if every call gave it one float tensor."""
    plain = (nn.Sequential, nn.Linear, nn.Embedding, *_CONVOLUTIONS.values())
    calls: dict[nn.Module, list[Tensor | None]] = defaultdict(list)

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        single = len(args) == 1 and not kwargs and isinstance(args[0], Tensor) and args[0].is_floating_point()
        calls[module].append(args[0].clone() if single else None)

    candidates = {
        name: module
        for name, module in model.named_modules()
        if name and type(module) not in plain and not isinstance(module, torch.jit.ScriptModule) and _matrices(module)
    }
    with ExitStack() as hooks:
        for module in candidates.values():
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        if candidates:
            forward(model, example)
    given: dict[str, Any] = {name: calls[module] for name, module in candidates.items()}
    return {name: inputs for name, inputs in given.items() if inputs and all(each is not None for each in inputs)}


def _plain_equivalent(module: nn.Module, inputs: list[Tensor], keep_trainable: bool) -> nn.Module | None:
    source = inputs[0].clone()
    with _LinearTrace(source) as trace:
        output = module(source)
    products, matrices = trace.products, _matrices(module)
    if len(products) == len(matrices) == 1:
        # Either the layer is plain already, or it is a child, which is looked at in its turn.
        is_plain = products[0].weight is getattr(module, "weight", None) and products[0].name in (
            "linear",
            *_CONVOLUTIONS,
        )
        if is_plain or not _matrices(module, recurse=False):
            return None
    if keep_trainable and not (len(products) == len(matrices) == 1 and products[0].weight is matrices[0]):
        return None
    for product in sorted(products, key=lambda each: -each.weight.numel()):
        if spec := _whole_map(product, source, output):
            weight, bias = _weights(module, spec, source.ndim, product if len(products) == 1 else None)
            layer = new_layer(replace(spec, bias=bool(bias.any()) or getattr(module, "bias", None) is not None))
            layer.weight.copy_(weight)
            if layer.bias is not None:
                layer.bias.copy_(bias)
            # Real inputs may all lie where a map that is not affine looks as if it were.
            noise = torch.randn(source.shape, generator=torch.Generator().manual_seed(0))
            agrees = all(are_close(layer(each), module(each.clone()), _TOLERANCE) for each in (*inputs, noise))
            return layer.eval() if agrees else None
    return None


def _whole_map(product: _Product, source: Tensor, output: Tensor) -> PlainLayer | None:
    """The layer that has this product's weight, if it leads from the module's input to its output."""
    shape = tuple(product.weight.shape)
    if product.name not in _CONVOLUTIONS:
        wanted = (output.shape[-1], source.shape[-1])
        return PlainLayer(wanted, True) if wanted in (shape, shape[::-1]) else None
    groups = product.argument(6, "groups", 1)
    if shape[0] != output.shape[1] or shape[1] * groups != source.shape[1]:
        return None

    def for_each_axis(value: Any) -> tuple[int, ...]:
        values = (value,) if isinstance(value, int) else tuple(value)
        return values * ((len(shape) - 2) // len(values))

    stride, dilation = (for_each_axis(product.argument(at, key, 1)) for at, key in ((3, "stride"), (5, "dilation")))
    padding = product.argument(4, "padding", 0)
    if padding == "same":
        padding = [step * (side - 1) // 2 for step, side in zip(dilation, shape[2:], strict=True)]
    return PlainLayer(shape, True, stride, for_each_axis(0 if padding == "valid" else padding), dilation, groups)


def _weights(module: nn.Module, spec: PlainLayer, rank: int, only: _Product | None) -> tuple[Tensor, Tensor]:
    """The weight and the bias, read from the module's responses. `only` is its product, if it has but one."""
    if spec.stride:
        return _convolution_weights(module, spec, only)
    outputs, inputs = spec.weight_shape

    def response(rows: Tensor) -> Tensor:
        return module(rows.reshape(*[1] * (rank - 2), *rows.shape)).reshape(-1, outputs)

    bias = response(torch.zeros(1, inputs))[0]
    if only:
        # Probing every input takes seconds on a model of GPT-2's size, and the weight is mostly used as it is.
        ramp = torch.linspace(1, 2, inputs)[None]
        for weight in (only.weight, only.weight.T):
            if weight.shape == spec.weight_shape and are_close(ramp @ weight.T + bias, response(ramp.clone()), 1e-5):
                return weight, bias
    return (response(torch.eye(inputs) * _PROBE) - bias).T / _PROBE, bias


def _convolution_weights(module: nn.Module, spec: PlainLayer, only: _Product | None) -> tuple[Tensor, Tensor]:
    """An output's gradient is its filter. The output is the first whose window lies clear of the padding."""
    outputs, inputs, *kernel = spec.weight_shape
    place = [-(-padding // stride) for padding, stride in zip(spec.padding, spec.stride, strict=True)]
    window = [
        slice(at * stride - padding, at * stride - padding + step * (side - 1) + 1, step)
        for at, stride, padding, step, side in zip(place, spec.stride, spec.padding, spec.dilation, kernel, strict=True)
    ]
    zeros = torch.zeros(1, inputs * spec.groups, *(each.stop for each in window))
    bias = module(zeros.clone())[0, :, *place]
    if only:
        ramp = torch.linspace(1, 2, zeros.numel()).view_as(zeros)
        as_it_is = getattr(torch, only.name)(
            ramp, only.weight, bias, spec.stride, spec.padding, spec.dilation, spec.groups
        )
        if are_close(as_it_is, module(ramp), 1e-5):
            return only.weight, bias
    each = torch.arange(outputs)
    with torch.enable_grad():
        probes = zeros.repeat_interleave(outputs, 0).requires_grad_()
        (filters,) = torch.autograd.grad(module(probes.clone())[each, each, *place].sum(), probes)
    by_group = filters[:, :, *window].unflatten(1, (spec.groups, inputs))
    return by_group[each, each // (outputs // spec.groups)], bias


def new_layer(spec: PlainLayer) -> Any:
    """A layer whose weights are not initialised."""
    outputs, inputs, *kernel = spec.weight_shape
    if not kernel:
        return nn.utils.skip_init(nn.Linear, inputs, outputs, spec.bias)
    geometry = (kernel, spec.stride, spec.padding, spec.dilation, spec.groups, spec.bias)
    return nn.utils.skip_init(_CONVOLUTIONS[f"conv{len(kernel)}d"], inputs * spec.groups, outputs, *geometry)


def describe_layer(layer: Any) -> PlainLayer:
    geometry = () if isinstance(layer, nn.Linear) else (layer.stride, layer.padding, layer.dilation, layer.groups)
    return PlainLayer(tuple(layer.weight.shape), layer.bias is not None, *geometry)


def has_enough_weights(module: nn.Module, spec: PlainLayer) -> bool:
    """Whether the module has enough weights to be that layer. A manifest may come from anyone."""
    return 0 < prod(spec.weight_shape) <= sum(each.numel() for each in (*module.parameters(), *module.buffers()))
