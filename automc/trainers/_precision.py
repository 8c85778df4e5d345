from copy import deepcopy
from time import perf_counter
from typing import Any

import torch
from torch import nn

from automc.models import forward


def bfloat16_is_faster(model: nn.Module, inputs: Any) -> bool:
    """Even with the instructions for it, narrow layers can lose more in conversions than they gain."""
    if not torch.cpu._is_avx512_bf16_supported():
        return False
    model = deepcopy(model).train()

    def seconds(bfloat16: bool) -> float:
        start = perf_counter()
        with torch.autocast("cpu", enabled=bfloat16):
            outputs = forward(model, inputs)
        outputs[0].float().sum().backward()
        return perf_counter() - start

    try:
        plain, halved = (min(seconds(bfloat16) for _ in range(3)) for bfloat16 in (False, True))
    except RuntimeError:  # Some operators have no bfloat16 kernel.
        return False
    return halved < 0.9 * plain
