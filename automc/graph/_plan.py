"""Physically narrows a model and takes blocks out of it."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import PruningPlan
from automc.graph._trace import stored_tensors


class Skipped(nn.Module):
    """Stands where a module of a removed block stood."""

    def __init__(self, returns: str) -> None:
        super().__init__()
        self.returns = returns

    def forward(self, x: Tensor, *_args: Any, **_kwargs: Any) -> Tensor | tuple[Tensor, None]:
        first, _, second = self.returns.partition(", ")
        x = torch.zeros_like(x) if first == "zero" else x
        return (x, None) if second else x

    def extra_repr(self) -> str:
        return self.returns


def apply_plan(model: nn.Module, surgery: PruningPlan) -> nn.Module:
    """A new model, with the surgery done."""
    model = deepcopy(model)
    tensors = stored_tensors(model)
    for name, axes in surgery.kept.items():
        for axis, indices in axes.items():
            # Assigning to `data` keeps tied weights tied.
            tensors[name].data = tensors[name].data.index_select(
                axis, torch.tensor(indices, device=tensors[name].device)
            )
    for owner in {name.rpartition(".")[0] for name in surgery.kept}:
        _restate_widths(model.get_submodule(owner))
    for name, count in surgery.counts.items():
        owner, _, attribute = name.rpartition(".")
        # A manifest may come from anyone, and may change nothing but a number.
        if type(vars(model.get_submodule(owner))[attribute]) is int:
            setattr(model.get_submodule(owner), attribute, count)
    for name, returns in surgery.skipped.items():
        model.set_submodule(name, Skipped(returns).train(model.training), strict=True)
    return model


def _restate_widths(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        if 1 < module.groups == module.in_channels:
            module.groups = len(module.weight) * module.groups // module.out_channels
        module.out_channels, module.in_channels = len(module.weight), module.weight.shape[1] * module.groups
    elif isinstance(module, nn.modules.batchnorm._NormBase):
        module.num_features = len(next(iter(stored_tensors(module).values())))
    elif isinstance(module, nn.LayerNorm | nn.RMSNorm):
        module.normalized_shape = tuple(module.weight.shape)
    elif isinstance(module, nn.modules.conv._ConvTransposeNd):
        module.in_channels = len(module.weight)
    elif isinstance(module, nn.RNNBase):
        module.input_size = module.get_parameter("weight_ih_l0").shape[1]
    elif isinstance(module, nn.GroupNorm):
        module.num_channels = len(module.weight)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
