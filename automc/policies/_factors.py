"""Low-rank factors: a k × k convolution as a k × 1 and a 1 × k one, with few channels between them.

This is the spatial separation of Jaderberg et al. (2014), by a singular value decomposition as in Tai et al. (2016).
Unlike theirs, it minimises the error of the outputs, and not that of the weights.
"""

from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

_GEOMETRY = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation")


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
        return _product(self.vertical.weight, self.horizontal.weight)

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
    for name, rank in ranks.items():
        model.set_submodule(name, FactorisedConv2d(model.get_submodule(name), rank), strict=True)


class Factoriser:
    """The factors of a model that is being refitted.

    Meanwhile its layers hold their products, so that each makes up for those before it.
    """

    def __init__(self, model: nn.Module, ranks: Mapping[str, int]) -> None:
        self._model, self._ranks = model, ranks
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}

    def truncate(self, name: str, weight: Tensor, gains: Tensor, patches: Tensor) -> Tensor:
        self._factors[name] = _nearest_factors(self._ranks[name], weight, gains, patches)
        return _product(*self._factors[name])

    @torch.no_grad()
    def finish(self) -> None:
        for name in self._ranks.keys() - self._factors.keys():  # The refit never saw this layer run.
            weight = self._model.get_parameter(f"{name}.weight")
            self.truncate(name, weight, torch.ones(len(weight)), torch.zeros(1, weight[0].numel()))
        split_layers(self._model, self._ranks)
        for name, (vertical, horizontal) in self._factors.items():
            self._model.get_parameter(f"{name}.vertical.weight").copy_(vertical)
            self._model.get_parameter(f"{name}.horizontal.weight").copy_(horizontal)


def merge_factors(model: nn.Module) -> nn.Module:
    """A model that has its original's layers again, and so can be pruned further."""
    names = [name for name, module in model.named_modules() if isinstance(module, FactorisedConv2d)]
    if not names:
        return model
    model = deepcopy(model)
    for name in names:
        factors: Any = model.get_submodule(name)
        model.set_submodule(name, factors.merged(), strict=True)
    return model


def with_factors(layers: Collection[str], ranks: Mapping[str, int]) -> set[str]:
    """The layers' names in a factorised model."""
    whole = {name for name in layers if name not in ranks}
    return whole | {f"{name}.{factor}" for name in layers if name in ranks for factor in ("vertical", "horizontal")}


def _nearest_factors(rank: int, weight: Tensor, gains: Tensor, patches: Tensor) -> tuple[Tensor, Tensor]:
    """The factors whose outputs, times `gains`, are nearest to the weight's for these centred inputs."""
    outputs, inputs, height, width = weight.shape
    taps = patches.view(len(patches), inputs * height, width)
    filters = weight.reshape(outputs, inputs * height, width)
    # The fewer rows there are for each unknown, the more the weights' own error counts.
    damping = (0.01 + 0.2 * patches.shape[1] / len(patches)) * patches.square().sum() / patches.shape[1] + 1e-8

    # The vertical filters are exact if the inputs' covariance is a Kronecker product, of a column's and a row's.
    columns, rows = taps.transpose(1, 2).flatten(0, 1), taps.flatten(0, 1)
    of_a_column = columns.T @ columns / width + damping * torch.eye(inputs * height)
    of_a_row = rows.T @ rows / (inputs * height) + damping * torch.eye(width)
    whitened = (filters * gains[:, None, None] @ torch.linalg.cholesky(of_a_row)).transpose(0, 1).flatten(1)
    directions = torch.linalg.eigh(whitened.T @ of_a_column @ whitened).eigenvectors[:, -rank:]
    # A rotation gives all the channels between the factors a like range, which int8 needs.
    rotation = torch.linalg.qr(torch.randn(rank, rank, generator=torch.Generator().manual_seed(0))).Q
    vertical = torch.linalg.qr(whitened @ directions.flip(1)).Q @ rotation

    # The horizontal ones are then a ridge regression on what those give.
    between = torch.einsum("naw,ar->nrw", taps, vertical).flatten(1)
    projected = torch.einsum("oaw,ar->rwo", filters, vertical).flatten(0, 1)
    gram = between.T @ between + damping * torch.eye(rank * width)
    horizontal = torch.linalg.solve(gram, between.T @ (patches @ weight.flatten(1).T) + damping * projected)
    return vertical.T.reshape(rank, inputs, height, 1), horizontal.T.reshape(outputs, rank, 1, width)


def _product(vertical: Tensor, horizontal: Tensor) -> Tensor:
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
