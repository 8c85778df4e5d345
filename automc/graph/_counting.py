"""Counts a PyTorch model's multiply-accumulates and parameters."""

from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from automc.models import forward


def count_macs(model: nn.Module, example: Any) -> int:
    """The multiply-accumulates of convolutions and matrix products, for each example of the batch."""
    # The counter does not see into the fused kernels for recurrent layers and attention.
    with (
        torch.backends.mkldnn.flags(False, None, None, None),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        forward(model, example)
    return counter.get_total_flops() // 2 // len(tree_leaves(example)[0])


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
