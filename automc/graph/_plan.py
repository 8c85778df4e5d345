"""Applies a PruningPlan: physically narrows a model, and takes blocks out of it."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from automc.core import PruningPlan
from automc.graph._trace import stored_tensors


class Skipped(nn.Module):
    """The stand-in for a module of a removed block. It returns its input or zeros, alone or first of a pair."""

    def __init__(self, returns: str) -> None:
        super().__init__()
        self.returns = returns

    def forward(self, *args: Any, **kwargs: Any) -> Tensor | tuple[Tensor, None]:
        x = args[0] if args else next(each for each in kwargs.values() if isinstance(each, Tensor))
        first, _, second = self.returns.partition(", ")
        x = torch.zeros_like(x) if first == "zero" else x
        return (x, None) if second else x

    def extra_repr(self) -> str:
        return self.returns


def apply_plan(model: nn.Module, plan: PruningPlan, shared: Iterable[nn.Module | Tensor] = ()) -> nn.Module:
    """A new model, with the plan applied.

    A short-lived model need not be a whole copy. It holds the original's own `shared` modules, which the plan must not
    touch, and its `shared` tensors, or views of them.
    """
    copies: dict[int, Any] = {id(each): each for each in shared}
    tensors = stored_tensors(model)
    narrowed = {id(tensors[name]): (tensors[name], axes) for name, axes in plan.kept.items()}
    copies |= {key: _narrowed(tensor, axes, may_view=key in copies) for key, (tensor, axes) in narrowed.items()}
    changed = {id(copies[key]) for key in narrowed}
    model = deepcopy(model, copies)
    for module in model.modules():
        if any(id(tensor) in changed for tensor in (*module.parameters(False), *module.buffers(False))):
            _restate_widths(module)
    for name, count in plan.counts.items():
        owner, _, attribute = name.rpartition(".")
        # A manifest may come from anyone, and may change nothing but a number.
        if type(vars(model.get_submodule(owner))[attribute]) is int:
            setattr(model.get_submodule(owner), attribute, count)
    for name, returns in plan.skipped.items():
        model.set_submodule(name, Skipped(returns).train(model.training), strict=True)
    return model


def _narrowed(tensor: Tensor, axes: Mapping[int, tuple[int, ...]], may_view: bool) -> Tensor:
    data = tensor.detach() if axes else tensor.detach().clone()
    for axis, indices in axes.items():
        if may_view and indices[-1] - indices[0] + 1 == len(indices):
            data = data.narrow(axis, indices[0], len(indices))
        else:
            data = data.index_select(axis, torch.tensor(indices, device=data.device))
    return nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data


def _restate_widths(module: Any) -> None:
    """Brings a module's attributes into line with its narrowed tensors."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
        if 1 < module.groups == module.in_channels:
            module.groups = len(module.weight) * module.groups // module.out_channels
        module.out_channels, module.in_channels = len(module.weight), module.weight.shape[1] * module.groups
    elif isinstance(module, nn.modules.conv._ConvTransposeNd):
        module.in_channels, module.out_channels = len(module.weight), module.weight.shape[1] * module.groups
    elif isinstance(module, nn.modules.batchnorm._NormBase):
        module.num_features = len(next(iter(stored_tensors(module).values())))
    elif hasattr(module, "normalized_shape") and hasattr(module, "weight"):
        # Hand-written layer norms, such as ConvNeXt's, keep this attribute too.
        module.normalized_shape = tuple(module.weight.shape)
    elif isinstance(module, nn.Embedding | nn.EmbeddingBag):
        module.embedding_dim = module.weight.shape[1]
    elif isinstance(module, nn.RNNBase):
        module.input_size = module.get_parameter("weight_ih_l0").shape[1]
    elif isinstance(module, nn.GroupNorm):
        module.num_channels = len(module.weight)
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
