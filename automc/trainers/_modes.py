"""Which parts of a model are in training mode while it is fine-tuned."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from automc.models import forward, is_detector
from automc.tasks import relative_error

_TOLERATED_SHIFT = 0.08


def _batch_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]


@torch.no_grad()
def should_freeze_bn(model: nn.Module, inputs: Any) -> bool:
    """Small batches, or data unlike what the model was trained on, make it another function in training mode."""
    if not _batch_norms(model):
        return False
    shifted = deepcopy(model)
    for norm in _batch_norms(shifted):
        norm.train()
    return bool(relative_error(forward(shifted, inputs), forward(model, inputs)) > _TOLERATED_SHIFT)


@torch.no_grad()
def set_training_mode(model: nn.Module, inputs: Any, frozen_norms: bool, dropout: bool) -> None:
    """A model that gives other outputs in training mode, as a YOLO does, stays out of it but for its norms."""
    wanted = [output.shape for output in forward(model.eval(), inputs)]
    found = [output.shape for output in forward(deepcopy(model).train(), inputs)]
    # A detector gives its loss only in training mode.
    model.train(is_detector(model) or (dropout and found[: len(wanted)] == wanted))
    for module in model.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has no backward pass otherwise.
            module.train()
    for norm in _batch_norms(model):
        norm.train(not frozen_norms)
