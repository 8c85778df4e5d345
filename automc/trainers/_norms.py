"""Whether batch normalisation should keep its statistics while a model is fine-tuned."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from automc.models import forward
from automc.tasks import relative_error

_TOLERATED_SHIFT = 0.08


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


@torch.no_grad()
def batches_mislead(model: nn.Module, inputs: Any) -> bool:
    """Small batches, or data unlike what the model was trained on, make it another function in training mode."""
    if not batch_norms(model):
        return False
    shifted = deepcopy(model)
    for norm in batch_norms(shifted):
        norm.train()
    return bool(relative_error(forward(shifted, inputs), forward(model, inputs)) > _TOLERATED_SHIFT)
