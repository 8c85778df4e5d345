from copy import deepcopy
from time import perf_counter
from typing import Any

import torch
from torch import nn

from automc.models import forward


def choose_half(model: nn.Module, inputs: Any, device: str) -> torch.dtype | None:
    """Even on a CPU with the instructions for bfloat16, narrow layers can lose more in conversions than they gain."""
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if not torch.cpu._is_avx512_bf16_supported():
        return None
    model = deepcopy(model).train()

    def seconds(bfloat16: bool) -> float:
        start = perf_counter()
        with torch.autocast("cpu", enabled=bfloat16):
            outputs = forward(model, inputs)
        outputs[0].float().sum().backward()
        return perf_counter() - start

    try:
        plain, halved = (min(seconds(bfloat16) for _ in range(2)) for bfloat16 in (False, True))
    except RuntimeError:  # Some operators have no bfloat16 kernel.
        return None
    return torch.bfloat16 if halved < 0.9 * plain else None
