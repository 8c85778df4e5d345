"""Low-rank factors: a k × k convolution as a k × 1 and a 1 × k one, with few channels between them."""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from automc.models import replace_modules

_GEOMETRY = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")


class FactorisedConv2d(nn.Module):
    """The two factors. It has the attributes of the convolution that it stands for, which a model's code may read."""

    def __init__(self, whole: Any, rank: int) -> None:
        super().__init__()
        self._geometry = {name: getattr(whole, name) for name in _GEOMETRY}
        vars(self).update(self._geometry)
        self.vertical = _along(0, whole, whole.in_channels, rank)
        self.horizontal = _along(1, whole, rank, whole.out_channels)
        self.horizontal.bias = whole.bias
        self.train(whole.training)

    @property
    def weight(self) -> Tensor:
        return product(self.vertical.weight, self.horizontal.weight)

    @property
    def bias(self) -> Tensor | None:
        return self.horizontal.bias

    def forward(self, input: Tensor) -> Tensor:
        return self.horizontal(self.vertical(input))

    def merged(self) -> nn.Conv2d:
        """One convolution that computes the same."""
        whole = nn.Conv2d(**self._geometry, bias=False, device="meta")
        whole.weight, whole.bias = nn.Parameter(self.weight.detach().contiguous()), self.horizontal.bias
        return whole.train(self.training)


def is_plain_convolution(module: Any) -> bool:
    """Whether a module does no more than its factors would."""
    is_plain = type(module) is nn.Conv2d and module.padding_mode == "zeros" and "forward" not in vars(module)
    return is_plain and not (module._forward_hooks or module._forward_pre_hooks)


def split_layers(model: nn.Module, ranks: Mapping[str, int]) -> None:
    """Gives these layers factors, whose weights are still to be set."""
    wanted = {model.get_submodule(name): rank for name, rank in ranks.items()}
    if wanted:
        replace_modules(model, lambda module: FactorisedConv2d(module, wanted[module]) if module in wanted else module)


def merge_factors(model: nn.Module, layers: Collection[str]) -> nn.Module:
    """A model that has these layers whole again, and so can be pruned further."""
    if not layers:
        return model
    model = deepcopy(model)
    factorised: list[Any] = [model.get_submodule(name) for name in layers]
    merged = {module: module.merged() for module in factorised}
    replace_modules(model, lambda module: merged.get(module, module))
    return model


def with_factors(layers: Collection[str], ranks: Mapping[str, int]) -> set[str]:
    """The layers' names in a factorised model."""
    whole = {name for name in layers if name not in ranks}
    return whole | {factor for name in layers if name in ranks for factor in factor_names(name)}


def factor_names(layer: str) -> tuple[str, str]:
    return f"{layer}.vertical", f"{layer}.horizontal"


def factor_weights(name: str, whole: nn.Module, rank: int) -> dict[str, Tensor]:
    """Zeros in the shapes of a layer's factors, by their names."""
    factors = FactorisedConv2d(whole, rank)
    return dict(zip(factor_names(name), (factors.vertical.weight, factors.horizontal.weight), strict=True))


def vertical_factors(model: nn.Module, layers: Collection[str]) -> dict[str, Tensor]:
    return {name: model.get_parameter(f"{name}.vertical.weight").detach() for name in layers}


def product(vertical: Tensor, horizontal: Tensor) -> Tensor:
    return torch.einsum("rih,orw->oihw", vertical[..., 0], horizontal[:, :, 0])


def _along(axis: int, whole: Any, inputs: int, outputs: int) -> nn.Conv2d:
    """A convolution with the geometry of `whole` along one axis, and weights of zero."""

    def only(pair: Any, neutral: int) -> Any:
        if isinstance(pair, str):  # A padding of "same" or "valid".
            return pair
        return (pair[0], neutral) if axis == 0 else (neutral, pair[1])

    geometry = only(whole.kernel_size, 1), only(whole.stride, 1), only(whole.padding, 0), only(whole.dilation, 1)
    layer = nn.Conv2d(inputs, outputs, *geometry, bias=False, device="meta")
    layer.weight = nn.Parameter(whole.weight.new_zeros(layer.weight.shape))
    return layer
