"""A model's inputs as text, from which a batch like them can be made again."""

import json
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map


def describe_inputs(batch: Any) -> Any:
    def describe(tensor: Tensor) -> str:
        return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

    return tree_map(describe, batch)


def zeros_like_described(inputs: Any) -> Any:
    def zeros(text: str) -> Tensor:
        at = text.index("[")
        return torch.zeros(json.loads(text[at:]), dtype=vars(torch)[text[:at]])

    return tree_map(zeros, inputs)
