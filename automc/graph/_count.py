from typing import Any

from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from automc.models import forward


def count_macs(model: nn.Module, example: Any) -> int:
    """The multiply-accumulates of convolutions and matrix products, for each example of the batch."""
    with FlopCounterMode(display=False) as counter:
        forward(model, example)
    return counter.get_total_flops() // 2 // len(tree_leaves(example)[0])


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
